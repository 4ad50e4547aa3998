"""Each rank's peak memory and traffic with sharded tables, on this machine's loopback (Linux).

    python -m benchmarks.ranks

Every rank takes a batch of the same size, with one id for each of 26 features, and trains them with
row-wise Adagrad in the backward pass. Memory is the growth of the process's peak resident size.
Traffic is what the kernel counts as sent on the process's TCP sockets. Beside it stands the traffic
worked out from the ids, which is also given for numbers of ranks that are not run.
"""

import argparse
import os
import re
import socket
import stat
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from examples.clicks import skewed_ids
from paddle_ops import distributed, nn, optim
from paddle_ops.distributed.layout import Layout, Router

HEIGHTS = [int(height) for height in np.geomspace(10, 1_000_000, 26)]
WIDTH, BATCH, STEPS = 64, 4096, 5
MB = 1e6


def batch_of(rank: int, step: int) -> Tensor:
    return skewed_ids(BATCH, HEIGHTS, torch.Generator().manual_seed(rank * STEPS + step))


def worked_out(ranks: int) -> tuple[Tensor, float]:
    """The bytes that each rank sends in a step, and the mean number of distinct ids in a batch."""
    router = Router(Layout(tuple(HEIGHTS), ranks, 0), torch.device("cpu"))
    firsts = torch.tensor([0, *HEIGHTS[:-1]]).cumsum(0)
    asks = torch.zeros(ranks, ranks, dtype=torch.float64)  # How many rows rank i asks of rank j.
    for rank in range(ranks):
        for step in range(STEPS):
            places = router.places((batch_of(rank, step) + firsts).unique()).sort().values
            asks[rank] += torch.tensor(router.counts_by_rank(places)) / STEPS
    distinct = asks.sum().item() / ranks
    asks.fill_diagonal_(0)
    return asks.sum(1) * (4 + 4 * WIDTH) + asks.sum(0) * 4 * WIDTH, distinct


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def sent_bytes() -> int:
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # Not a TCP socket, or the listing's own descriptor.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
                sent, sent_again = struct.unpack_from("QQ", info, 200)  # See linux/tcp.h.
                total += sent - sent_again
    return total


def job(checkpoint: Path) -> tuple[float, list[int]]:
    """The bytes sent in a step, and the peak after building, training, saving and loading."""
    tables = distributed.shard_tables(nn.EmbeddingBagCollection(HEIGHTS, WIDTH, device="meta"))
    optimizer = optim.Adagrad(tables.parameters(), rowwise=True)
    optim.update_in_backward(tables, optimizer)
    peaks, before = [resident_bytes("VmHWM")], sent_bytes()
    for step in range(STEPS):
        tables(batch_of(dist.get_rank(), step)).sum().backward()
        optimizer.step()
    dist.barrier()
    sent = (sent_bytes() - before) / STEPS
    peaks.append(resident_bytes("VmHWM"))
    state = dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(tables, optimizer)))
    dcp.save(state, checkpoint_id=checkpoint)
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(tables, optimizer, **state)
    return sent, [*peaks, resident_bytes("VmHWM")]


def measure(rank: int, ranks: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=ranks, rank=rank)
    optim.SGD([torch.ones(1)]).step()  # torch's optimizers import a lot when first used.
    start = resident_bytes("VmRSS")
    sent, peaks = job(folder / "checkpoint")
    figures = [sent, *(peak - start for peak in peaks)]
    torch.save(figures, folder / f"{rank}.pt")
    dist.destroy_process_group()


def span(values: Tensor, digits: int) -> str:
    low, high = (f"{x / MB:.{digits}f}" for x in values.aminmax())
    return low if low == high else f"{low} to {high}"


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--run", type=int, nargs="*", default=[1, 2, 4], metavar="RANKS")
    parser.add_argument("--work-out", type=int, nargs="*", default=[64], metavar="RANKS")
    args = parser.parse_args()
    print(f"{sum(HEIGHTS):,} rows of width {WIDTH}: {sum(HEIGHTS) * (WIDTH + 1) * 4 / MB:.0f} MB")
    print(f"{BATCH * len(HEIGHTS):,} ids in each rank's batch, {worked_out(1)[1]:,.0f} distinct\n")
    print("| Ranks | MB sent per step | Worked out | Peak MB, built | Trained | Saved and loaded |")
    print("|---|---|---|---|---|---|")
    for ranks in args.run:
        with tempfile.TemporaryDirectory() as name:
            torch.multiprocessing.spawn(measure, (ranks, Path(name)), ranks)
            by_rank = [torch.load(Path(name) / f"{rank}.pt") for rank in range(ranks)]
        sent, *peaks = torch.tensor(by_rank).T
        cells = [span(sent, 2), span(worked_out(ranks)[0], 2), *(span(x, 0) for x in peaks)]
        print(f"| {ranks} | {' | '.join(cells)} |")
    for ranks in args.work_out:
        print(f"| {ranks} | | {span(worked_out(ranks)[0], 2)} | | | |")


if __name__ == "__main__":
    main()

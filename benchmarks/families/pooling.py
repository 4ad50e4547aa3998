"""Sum and max pooling, forward and backward, at several mixes of lengths."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, compiled, each_with_backward, with_backward
from benchmarks.sequences import Batch, mixes

WIDTH = 128


def _job(setup: Setup, mix: str, batch: Batch, kind: str) -> Job:
    x, grad = setup.randn(batch.total, WIDTH, grad=True), setup.randn(batch.count, WIDTH)
    index = batch.sequence[:, None].expand_as(x)

    def peaks(rows: Tensor) -> Tensor:
        return torch.full_like(grad, -torch.inf).scatter_reduce_(0, index, rows, "amax")

    def spread(rows: Tensor) -> Tensor:
        return rows.index_select(0, batch.sequence)

    def sum_by_hand() -> tuple[Tensor, Tensor]:
        return batch.bag(x.detach(), kind), spread(grad)

    def max_by_hand() -> tuple[Tensor, Tensor]:
        out = peaks(x.detach())
        return out, spread(grad).where(x == spread(out), 0)

    forwards = {
        "segment_reduce": partial(
            torch.segment_reduce, x, kind, offsets=batch.offsets, unsafe=True
        ),
        "bag": partial(batch.bag, x, kind),
    }
    if kind == "sum":
        forwards["index_add"] = lambda: torch.zeros_like(grad).index_add_(0, batch.sequence, x)
    else:
        forwards["scatter"] = partial(peaks, x)
    if batch.can_pad:
        forwards["padded"] = lambda: (
            batch.pad(x, 0).sum(1) if kind == "sum" else batch.pad(x, -torch.inf).max(1).values
        )
    peers = each_with_backward(forwards, [x], grad)
    if kind == "sum":
        peers["by hand"] = sum_by_hand  # Two kernels that torch.compile does not improve.
    else:
        peers["compiled by hand"] = compiled(max_by_hand)
    return Job(
        f"{kind} pooling fwd+bwd",
        mix,
        with_backward(lambda: paddle_ops.sequence_pool(x, batch.offsets, reduce=kind), [x], grad),
        peers,
        traffic=2 * (x.nbytes + grad.nbytes),
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for kind in ("sum", "max"):
        for mix, batch in mixes(setup.size(1 << 15, 1 << 19), setup.device):
            yield _job(setup, mix, batch, kind)

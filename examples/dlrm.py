"""Predicts clicks with a DLRM, whose tables are updated in the backward pass.

    python -m examples.dlrm
    torchrun --nproc-per-node 2 -m examples.dlrm --checkpoint run --epochs 1
    torchrun --nproc-per-node 3 -m examples.dlrm --checkpoint run

Under torchrun the tables are sharded, and each rank takes its share of every batch. A random tenth
of the samples is held out for testing.
"""

import argparse
import re
import shutil
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn import Linear, Sequential, SiLU
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

from examples.clicks import Clicks, Log, generate_log, load_log
from examples.inputs import load_or_exit, make_parser, positive, process_group
from paddle_ops import distributed, nn, optim

WIDTH = 16
BATCH = 512


class DLRM(torch.nn.Module):
    """Each feature gives a vector. The top layers see them, and their dot products in pairs."""

    def __init__(self, tables: nn.EmbeddingBagCollection, numbers: int) -> None:
        super().__init__()
        count = 1 + len(tables.features)
        self.register_buffer("pairs", torch.triu_indices(count, count, 1), persistent=False)
        inputs = count * WIDTH + self.pairs.shape[1]
        self.tables = tables
        self.bottom = Sequential(Linear(numbers, 64), SiLU(), Linear(64, WIDTH))
        self.top = Sequential(Linear(inputs, 64), SiLU(), Linear(64, 1))

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        """The log odds of a click, `[B]`."""
        joined = torch.cat([self.bottom(numbers), self.tables(ids)], 1)
        vectors = joined.unflatten(1, (-1, WIDTH))
        dots = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([joined, dots], 1)).squeeze(1)


def new_model(log: Log, device: torch.device) -> DLRM:
    """The starting values are the same for any number of ranks."""
    torch.manual_seed(0)
    if dist.is_initialized():  # No rank ever holds the whole tables.
        tables = nn.EmbeddingBagCollection(log.heights, WIDTH, device="meta")
        distributed.shard_tables(tables)
    else:
        tables = nn.EmbeddingBagCollection(log.heights, WIDTH, device=device)
    for weight in tables.parameters():
        weight.detach().mul_(0.01)
    return DLRM(tables, log.training.numbers.shape[1]).to(device)


class Trainer:
    def __init__(self, log: Log, device: torch.device) -> None:
        self.device, self.checksum, self.epochs_done = device, log.checksum, 0
        self.network = self.model = model = new_model(log, device)
        self.rank, self.ranks = 0, 1
        if dist.is_initialized():
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
            self.network = DistributedDataParallel(model)
        groups = [
            {"params": model.tables.parameters(), "rowwise": True},
            {"params": [*model.bottom.parameters(), *model.top.parameters()]},
        ]
        self.optimizer = optim.Adagrad(groups, lr=0.03, initial_accumulator_value=1e-5)
        optim.update_in_backward(model, self.optimizer)

    def summed_loss(self, network: torch.nn.Module, clicks: Clicks, batch: Tensor) -> Tensor:
        """Over this rank's share of the batch, which may be empty."""
        ids, numbers, labels = clicks.take(batch[self.rank :: self.ranks], self.device)
        return binary_cross_entropy_with_logits(network(ids, numbers), labels, reduction="sum")

    def train_epoch(self, clicks: Clicks) -> None:
        # The order depends on the epoch alone, so a checkpoint needs no generator.
        generator = torch.Generator().manual_seed(self.epochs_done)
        for batch in torch.randperm(len(clicks.labels), generator=generator).split(BATCH):
            # The ranks' gradients are averaged, and their shares may be uneven.
            (self.summed_loss(self.network, clicks, batch) * self.ranks / len(batch)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.epochs_done += 1

    @torch.no_grad()
    def loss(self, clicks: Clicks) -> float:
        batches = torch.arange(len(clicks.labels)).split(BATCH)
        total = torch.stack([self.summed_loss(self.model, clicks, b) for b in batches]).sum()
        if dist.is_initialized():
            dist.all_reduce(total)
        return total.item() / len(clicks.labels)

    def state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "checksum": self.checksum}

    def save(self, folder: Path) -> None:
        """Removes the previous checkpoint only once the new one is complete."""
        previous = folder / f"epoch-{self.epochs_done - 1}"
        dcp.save(self.state(), checkpoint_id=folder / f"epoch-{self.epochs_done}")
        if self.rank == 0 and previous.exists():
            shutil.rmtree(previous)

    def load(self, folder: Path, epoch: int) -> None:
        path, saved, state = folder / f"epoch-{epoch}", {"checksum": ""}, self.state()
        dcp.load(saved, checkpoint_id=path)
        if saved["checksum"] != self.checksum:
            raise ValueError("it was trained on other data")
        dcp.load(state, checkpoint_id=path)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.epochs_done = epoch


def on_all_ranks(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def last_saved_epoch(folder: Path) -> int:
    """0 if there is none. The `.metadata` file is the last that a save writes."""
    folder.mkdir(parents=True, exist_ok=True)
    names = (path.parent.name for path in folder.glob("*/.metadata"))
    return max((int(n[6:]) for n in names if re.fullmatch(r"epoch-[0-9]+", n)), default=0)


def check_that_all_ranks_see(folder: Path) -> None:
    """On disks of their own, the ranks would each save a part that no later run could join."""
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    with ExitStack() as stack:
        mark = stack.enter_context(NamedTemporaryFile(dir=folder)).name if is_first else ""
        if not all(on_all_ranks((folder / Path(on_all_ranks(mark)[0]).name).exists())):
            raise ValueError("it is not on a disk that all ranks share")


def resume(trainer: Trainer, folder: Path, epochs: int) -> None:
    try:
        done = last_saved_epoch(folder)
        check_that_all_ranks_see(folder)
        if done > epochs:
            raise ValueError(f"it has done {done} epochs, but --epochs is {epochs}")
        if done:
            trainer.load(folder, done)
    except (OSError, ValueError, dcp.CheckpointException) as error:
        raise SystemExit(f"Cannot use {folder} as a checkpoint: {error}") from error


def run(log: Log, args: argparse.Namespace) -> None:
    if len(set(on_all_ranks(log.checksum))) > 1:
        raise SystemExit("The ranks have different data: give each the same --data")
    trainer = Trainer(log, args.device)
    report = print if trainer.rank == 0 else lambda _: None
    if args.checkpoint:
        resume(trainer, args.checkpoint, args.epochs)
    if trainer.epochs_done:
        report(f"resuming {args.checkpoint} after epoch {trainer.epochs_done}")
    while trainer.epochs_done < args.epochs:
        trainer.train_epoch(log.training)
        report(f"epoch {trainer.epochs_done}: training log loss {trainer.loss(log.training):.4f}")
        if args.checkpoint:
            trainer.save(args.checkpoint)
    guess = log.training.labels.mean().expand_as(log.test.labels)
    report(f"log loss of predicting the mean: {binary_cross_entropy(guess, log.test.labels):.4f}")
    report(f"test log loss: {trainer.loss(log.test):.4f}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "an .npz file with user, item and rating (default: generated)")
    parser.add_argument("--epochs", type=positive, default=2, help="in all (default: 2)")
    parser.add_argument("--checkpoint", type=Path, help="a folder; saved each epoch, and resumed")
    args = parser.parse_args(arguments)
    log = load_or_exit(load_log, args.data) if args.data else generate_log()
    # torch.distributed.checkpoint warns whenever one process uses it.
    warnings.filterwarnings("ignore", "torch.distributed is ")
    with process_group(args):
        run(log, args)


if __name__ == "__main__":
    main()

"""Predicts ratings by matrix factorisation. A step costs only the rows that its batch touches.

    python -m examples.recommender --checkpoint run.pt
    torchrun --nproc-per-node 2 -m examples.recommender

A tenth of the ratings is held out for testing.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from examples.inputs import load_or_exit, make_parser, positive, process_group
from examples.ratings import Ratings, generate_ratings, load_ratings
from paddle_ops import optim
from paddle_ops.distributed import TableSync

FACTORS = 16
BATCH = 1024
LEARNING_RATE = 0.01
L2 = 0.1
MAX_NORM = 1.0

State = dict[str, Any]


class Recommender(torch.nn.Module):
    """Each table row holds a bias, then the factors. The overall mean is a dense parameter."""

    def __init__(self, users: int, items: int, mean: float) -> None:
        super().__init__()
        self.users = torch.nn.Embedding(users, 1 + FACTORS, sparse=True)
        self.items = torch.nn.Embedding(items, 1 + FACTORS, sparse=True)
        self.mean = torch.nn.Parameter(torch.tensor(mean))
        for table in (self.users, self.items):
            torch.nn.init.normal_(table.weight, std=0.01)

    def forward(self, ratings: Ratings) -> tuple[Tensor, Tensor]:
        """Each rating's squared error, and the squared norm of the two rows behind it."""
        user, item = self.users(ratings.users), self.items(ratings.items)
        predicted = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return (predicted - ratings.scores).square(), (user.square() + item.square()).sum(1)


class Trainer:
    """Every process holds the whole model, and takes its share of each batch."""

    def __init__(self, model: Recommender, state: State | None) -> None:
        self.model, self.epochs_done = model, 0
        self.optimizer = optim.Adam(model.parameters(), lr=LEARNING_RATE)
        if state:
            try:
                model.load_state_dict(state["model"])
            except RuntimeError as error:
                raise SystemExit(f"The checkpoint is of another model: {error}") from error
            self.optimizer.load_state_dict(state["optimizer"])
            self.epochs_done = state["epochs_done"]
        self.rank, self.ranks, self.network = 0, 1, model
        if dist.is_initialized():
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
            TableSync(model)
            self.network = DistributedDataParallel(model)

    def train_epoch(self, ratings: Ratings) -> None:
        # The order depends on the epoch alone, so a checkpoint needs no generator.
        generator = torch.Generator().manual_seed(self.epochs_done)
        for batch in torch.randperm(len(ratings.scores), generator=generator).split(BATCH):
            errors, norms = self.network(ratings.take(batch[self.rank :: self.ranks]))
            self.optimizer.zero_grad()
            # The ranks' gradients are averaged, and their shares may be uneven.
            ((errors + L2 * norms).sum() * self.ranks / len(batch)).backward()
            optim.clip_grad_norm_(self.model.parameters(), MAX_NORM)
            self.optimizer.step()
        self.epochs_done += 1

    @torch.no_grad()
    def rmse(self, ratings: Ratings) -> float:
        return self.model(ratings)[0].mean().sqrt().item()

    def save(self, path: Path, checksum: str, held_out: str) -> None:
        """Replaces the file in one move, so an interrupted run keeps its last checkpoint."""
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        progress = {"epochs_done": self.epochs_done, "checksum": checksum, "held_out": held_out}
        torch.save(state | progress, _draft(path))
        _draft(path).replace(path)


def _draft(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.partial")


def _read_checkpoint(path: Path, checksum: str, args: argparse.Namespace) -> State:
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu")
            state = {key: saved[key] for key in ("model", "optimizer", "epochs_done", "checksum")}
            state["held_out"] = saved.get("held_out", "last")  # Release 0.1.0 knew no other.
        except Exception as error:  # Another kind of file raises errors of many types.
            raise ValueError("it is damaged, or not a checkpoint of this example") from error
    if state["checksum"] != checksum:
        raise ValueError("it was trained on other ratings")
    if args.held_out not in (None, state["held_out"]):
        raise ValueError(f"it was trained with --held-out {state['held_out']}")
    if (done := state["epochs_done"]) > args.epochs:
        raise ValueError(f"it has done {done} epochs, but --epochs is {args.epochs}")
    return state


def starting_state(checksum: str, args: argparse.Namespace) -> State | None:
    """The checkpoint of rank 0, whose disk the others may not see. All ranks go on, or all exit."""
    path, state, problem = args.checkpoint, None, None
    if path and not (dist.is_initialized() and dist.get_rank()):
        try:
            state = _read_checkpoint(path, checksum, args) if path.exists() else None
            if not state or state["epochs_done"] < args.epochs:  # Fail now, not after an epoch.
                path.parent.mkdir(parents=True, exist_ok=True)
                _draft(path).write_bytes(b"")
                _draft(path).unlink()
        except (OSError, ValueError) as error:
            problem = f"Cannot use {path} as a checkpoint: {error}"
    if dist.is_initialized():
        shared, checksums = [state, problem], [None] * dist.get_world_size()
        dist.broadcast_object_list(shared, src=0)
        dist.all_gather_object(checksums, checksum)
        state, problem = shared
        if len(set(checksums)) > 1:
            problem = "The ranks have different ratings: give each the same --data"
    if problem:
        raise SystemExit(problem)
    return state


def run(ratings: Ratings, args: argparse.Namespace) -> None:
    # The last bits of generated scores depend on the processor.
    checksum = ratings.checksum() if args.data else "generated"
    state = starting_state(checksum, args)
    held_out = state["held_out"] if state else args.held_out or "random"
    training, test = (part.to(args.device) for part in ratings.split(held_out))
    mean = training.scores.mean().item()
    torch.manual_seed(0)
    model = Recommender(int(ratings.users.max()) + 1, int(ratings.items.max()) + 1, mean)
    trainer = Trainer(model.to(args.device), state)
    if state and trainer.rank == 0:
        print(f"resuming {args.checkpoint} after epoch {trainer.epochs_done}")
    while trainer.epochs_done < args.epochs:
        trainer.train_epoch(training)
        if trainer.rank == 0:
            print(f"epoch {trainer.epochs_done}: training RMSE {trainer.rmse(training):.4f}")
            if args.checkpoint:
                trainer.save(args.checkpoint, checksum, held_out)
    if trainer.rank == 0:
        print(f"RMSE of predicting the mean: {(test.scores - mean).square().mean().sqrt():.4f}")
        print(f"test RMSE: {trainer.rmse(test):.4f}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "an .npz file with user, item and rating (default: generated)")
    parser.add_argument("--epochs", type=positive, default=5, help="in all (default: 5)")
    parser.add_argument("--checkpoint", type=Path, help="saved each epoch; resumed if it exists")
    parser.add_argument(
        "--held-out",
        choices=["random", "last"],
        help="the tenth to test on; last suits a file in time order (default: random)",
    )
    args = parser.parse_args(arguments)
    ratings = load_or_exit(load_ratings, args.data) if args.data else generate_ratings()
    with process_group(args):
        run(ratings, args)


if __name__ == "__main__":
    main()

"""Trains a GCN and a multi-head GAT to classify nodes, with their papers' settings.

With --torch-geometric the networks consist of torch_geometric's own layers, and one call of
paddle_ops.geometric.accelerate makes them run on this package's kernels.
"""

import math
import statistics
from collections.abc import Sequence
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from examples.graph_data import Graph, generate_graph, load_graph
from examples.graph_models import GAT, GCN
from examples.inputs import load_or_exit, make_parser, positive

WEIGHT_DECAY = 5e-4
PATIENCE = 100


class Run:
    """One network on one graph."""

    def __init__(self, model: Any, data: Graph) -> None:
        self.model = model.to(data.labels.device)
        self.data, self.graph = data, model.prepare(data.adjacency)

    def predict(self, nodes: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """The logits and the true labels of `nodes`."""
        with torch.set_grad_enabled(training):
            logits = self.model.train(training)(self.data.features, self.graph)
            return logits[nodes], self.data.labels[nodes]

    def train_epoch(self, optimizer: torch.optim.Optimizer) -> None:
        F.cross_entropy(*self.predict(self.data.train, training=True)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def accuracy(self, nodes: Tensor) -> float:
        logits, labels = self.predict(nodes)
        return (logits.argmax(1) == labels).float().mean().item()


def train_gcn(run: Run, epochs: int = 200) -> None:
    groups = [
        {"params": run.model.first.parameters(), "weight_decay": WEIGHT_DECAY},
        {"params": run.model.second.parameters()},
    ]
    optimizer = torch.optim.Adam(groups, lr=0.01, fused=True)
    for _ in range(epochs):
        run.train_epoch(optimizer)


def train_gat(run: Run, epochs: int = 1000) -> None:
    """Keeps the epoch of the lowest validation loss, and stops PATIENCE epochs after it."""
    model = run.model
    optimizer = torch.optim.Adam(model.parameters(), 0.005, weight_decay=WEIGHT_DECAY, fused=True)
    best_loss, best_epoch, best_state = math.inf, 0, model.state_dict()
    for epoch in range(epochs):
        run.train_epoch(optimizer)
        loss = F.cross_entropy(*run.predict(run.data.validation)).item()
        if loss < best_loss:
            best_loss, best_epoch, best_state = loss, epoch, deepcopy(model.state_dict())
        elif epoch - best_epoch >= PATIENCE:
            break
    model.load_state_dict(best_state)


TRAINERS = {"gcn": train_gcn, "gat": train_gat}


def make_model(name: str, data: Graph, from_torch_geometric: bool = False) -> torch.nn.Module:
    sizes = data.features.shape[1], int(data.labels.max()) + 1
    if not from_torch_geometric:
        return {"gcn": GCN, "gat": GAT}[name](*sizes)
    from examples.stock_graph_models import StockGAT, StockGCN

    return paddle_ops.geometric.accelerate({"gcn": StockGCN, "gat": StockGAT}[name](*sizes))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "an .npz file as in graph_data.py (default: a generated graph)")
    parser.add_argument("--models", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--seeds", type=positive, default=1, help="runs to average (default: 1)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--epochs", type=positive, help="default: GCN 200, GAT at most 1000")
    parser.add_argument("--torch-geometric", action="store_true", help="use its layers")
    args = parser.parse_args(arguments)
    if args.torch_geometric and not find_spec("torch_geometric"):
        parser.error("--torch-geometric needs the package torch_geometric, which is not installed")
    data = (load_or_exit(load_graph, args.data) if args.data else generate_graph()).to(args.device)
    print(f"{len(data.labels):,} nodes, {data.adjacency.nnz:,} edges, {len(data.train):,} labelled")

    for name in args.models:
        train, scores = TRAINERS[name], []
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            torch.manual_seed(seed)
            run = Run(make_model(name, data, args.torch_geometric), data)
            train(run, *([args.epochs] if args.epochs else []))
            scores.append(run.accuracy(data.test))
            print(
                f"{name.upper()} seed {seed}: "
                f"validation {run.accuracy(data.validation):.1%}, test {scores[-1]:.1%}",
                flush=True,
            )
        spread = f" +- {statistics.stdev(scores):.2%}" if args.seeds > 1 else ""
        print(f"{name.upper()} test accuracy: {statistics.mean(scores):.2%}{spread}")


if __name__ == "__main__":
    main()

"""Forward and backward of unchanged torch_geometric layers, through `geometric.accelerate`.

One case passes the same graph at every step, and the other a new batch of small graphs.
"""

import copy
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as layers

from benchmarks import matrices
from benchmarks.job import Job, Route, Setup, installed, with_backward
from benchmarks.stock_products import entry_rows
from paddle_ops.geometric import accelerate

WIDTH, HEADS = 64, 4
LAYERS: dict[str, Callable[[], Module]] = {
    "GCNConv": lambda: layers.GCNConv(WIDTH, WIDTH),
    "SAGEConv": lambda: layers.SAGEConv(WIDTH, WIDTH),
    "GINEConv": lambda: layers.GINEConv(torch.nn.Linear(WIDTH, WIDTH)),
    "GATConv": lambda: layers.GATConv(WIDTH, WIDTH // HEADS, HEADS, dropout=0.5),
    "GATv2Conv": lambda: layers.GATv2Conv(WIDTH, WIDTH // HEADS, HEADS),
    "TransformerConv": lambda: layers.TransformerConv(WIDTH, WIDTH // HEADS, HEADS),
}


def _one_graph(setup: Setup) -> tuple[list[Tensor], int]:
    pattern = matrices.whole_graph(setup)
    edges = torch.stack([entry_rows(pattern), pattern.col_indices()]).long()
    # GCNConv would treat an existing self-loop differently in each form of the graph.
    return [edges[:, edges[0] != edges[1]]], len(pattern)


def _molecules(setup: Setup) -> tuple[list[Tensor], int]:
    """256 batches of graphs with 25 nodes and 54 edges each, none of them a self-loop."""
    count = setup.size(256, 256)
    sources = torch.randint(25, (256, count, 54))
    targets = (sources + torch.randint_like(sources, 1, 25)) % 25
    ends = torch.stack([sources, targets], 1) + 25 * torch.arange(count)[:, None]
    return [batch.flatten(1).to(setup.device, copy=True) for batch in ends], 25 * count


def _job(setup: Setup, group: str, kind: str, batches: list[Tensor], nodes: int) -> Job:
    layer, is_fixed = LAYERS[kind]().to(setup.device), len(batches) == 1
    if kind == "GCNConv":
        layer.cached = is_fixed
    x, grad = setup.randn(nodes, WIDTH, grad=True), setup.randn(nodes, WIDTH)
    features = [setup.randn(batches[0].shape[1], WIDTH)] if kind == "GINEConv" else []

    def step(prepare: Callable = lambda model: model, form: Callable = lambda e: e) -> Route:
        """Only a graph that stays the same is brought into a route's form for free."""
        model = prepare(copy.deepcopy(layer))
        graphs = itertools.repeat(form(batches[0]))
        if not is_fixed:
            graphs = map(form, itertools.cycle(batches))
        inputs = [x, *model.parameters()]
        route = with_backward(lambda: model(x, next(graphs), *features), inputs, grad)
        return lambda: route()[:2]  # Some parameters' gradients are zero but for rounding.

    def torch_csr(edges: Tensor) -> Tensor:
        ones = x.new_ones(edges.shape[1])
        return torch.sparse_coo_tensor(edges.flip(0), ones, (nodes, nodes)).to_sparse_csr()

    torch.compiler.reset()
    peers = {"edge_index": step(), "compiled": step(torch.compile)}
    if kind in ("GCNConv", "SAGEConv") and is_fixed:
        peers["torch CSR"] = step(form=torch_csr)
    if not features and installed("torch_sparse"):
        from torch_sparse import SparseTensor

        sizes = {"sparse_sizes": (nodes, nodes)}
        peers["torch_sparse"] = step(form=lambda e: SparseTensor(row=e[1], col=e[0], **sizes))
    # Each route draws its own dropout.
    readers = dict.fromkeys(peers if kind == "GATConv" else ())
    return Job(group, kind, step(accelerate), peers, readers=readers, measures_memory=True)


def jobs(setup: Setup) -> Iterator[Job]:
    for group, make in (("PyG layer, one graph", _one_graph), ("PyG layer, new batch", _molecules)):
        if kinds := [kind for kind in LAYERS if setup.wants(f"{group} {kind}")]:
            batches, nodes = make(setup)
            yield from (_job(setup, group, kind, batches, nodes) for kind in kinds)

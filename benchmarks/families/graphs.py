"""The GCN and GAT of the examples, beside the same models in torch_geometric.

torch_geometric gets its self-loops and normalised weights for free, and each form of graph that
it takes without compiled add-ons. The graph is graph_tolokers.npz, if --data holds it.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GATConv, GCNConv

from benchmarks import matrices
from benchmarks.job import OURS, Job, Route, Setup
from examples.graph_models import GAT, GCN, GraphAttention, GraphConvolution
from paddle_ops import SparseMatrix

FEATURES, CLASSES = 64, 8
REAL_GRAPH = "graph_tolokers"


@torch.no_grad()
def _twin_layer(layer: GraphConvolution | GraphAttention) -> Module:
    if isinstance(layer, GraphConvolution):
        twin = GCNConv(*layer.weight.shape, normalize=False)
    else:
        heads, width = layer.source.shape
        twin = GATConv(len(layer.weight), width, heads, dropout=layer.dropout, add_self_loops=False)
        twin.att_src.copy_(layer.source)
        twin.att_dst.copy_(layer.target)
    twin.lin.weight.copy_(layer.weight.T)
    twin.bias.copy_(layer.bias)
    return twin


class Twin(Module):
    """A model's copy in torch_geometric's layers."""

    def __init__(self, model: GCN | GAT) -> None:
        super().__init__()
        self.first, self.second = _twin_layer(model.first), _twin_layer(model.second)
        self.activation = F.relu if isinstance(model, GCN) else F.elu
        self.dropout = torch.nn.Dropout(model.dropout)

    def forward(self, x: Tensor, graph: tuple[Tensor, ...]) -> Tensor:
        x = self.activation(self.first(self.dropout(x), *graph))
        return self.second(self.dropout(x), *graph)


def _jobs(setup: Setup, name: str, adjacency: SparseMatrix, model: GCN | GAT) -> Iterator[Job]:
    graph, x = model.prepare(adjacency), setup.randn(adjacency.shape[0], FEATURES)
    labels = torch.randint(CLASSES, (len(x),), device=setup.device)
    edges = torch.stack(graph.coordinates()).flip(0)  # From source to target.
    models = {
        "PyG edge_index": (
            Twin(model).to(setup.device),
            (edges,) if graph.values is None else (edges, graph.values),
        ),
        "PyG CSR": (Twin(model).to(setup.device), (graph.to_torch(),)),
        OURS: (model.to(setup.device), graph),
    }

    def inference(model: Module, graph: object) -> Route:
        model.eval()
        return torch.no_grad()(lambda: model(x, graph))

    def epoch(model: Module, graph: object) -> Route:
        optimizer = torch.optim.Adam(model.train().parameters(), lr=0.005)

        def route() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x, graph), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return route

    def job(make: Callable[[Module, object], Route]) -> Job:
        routes = {label: make(*pair) for label, pair in models.items()}
        ours = routes.pop(OURS)
        # In an epoch each model draws its own dropout.
        readers = dict.fromkeys(routes) if make is epoch else {}
        group = f"{type(model).__name__} {make.__name__}"
        return Job(group, name, ours, routes, readers=readers, measures_memory=True)

    yield job(inference)  # First, while the copies still have the same weights.
    yield job(epoch)


def jobs(setup: Setup) -> Iterator[Job]:
    name, pattern = REAL_GRAPH, dict(matrices.real(setup)).get(REAL_GRAPH)
    if pattern is None:
        name, pattern = "power-law", matrices.power_law(setup, 12_000, 1_000_000, symmetric=True)
    adjacency = SparseMatrix.from_torch(matrices.random_csr(setup, pattern))
    for model in (GCN, GAT):
        yield from _jobs(setup, name, adjacency, model(FEATURES, CLASSES))

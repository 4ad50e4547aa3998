"""Stock layers with their arguments, and a comparison with their accelerated copies."""

import copy

import pytest
import torch

gnn = pytest.importorskip("torch_geometric.nn")

from paddle_ops.geometric import accelerate, coverage  # noqa: E402

WIDTH = 6

# torch_geometric writes a class's `propagate` for the first layer that it sees. After one with
# another `aggr`, later layers would refuse sparse adjacency matrices.
gnn.SAGEConv(1, 1), gnn.GraphConv(1, 1), gnn.GINConv(torch.nn.Identity())


def linear():
    return torch.nn.Linear(WIDTH, 4)


# By name: a function from keyword options to a layer.
LAYERS = {
    "GCNConv": lambda **options: gnn.GCNConv(WIDTH, 4, **options),
    "SAGEConv": lambda in_channels=WIDTH, **options: gnn.SAGEConv(in_channels, 4, **options),
    "GraphConv": lambda in_channels=WIDTH, **options: gnn.GraphConv(in_channels, 4, **options),
    "GINConv": lambda **options: gnn.GINConv(linear(), 0.3, **options),
    "GINEConv": lambda **options: gnn.GINEConv(linear(), 0.3, **options),
    "GATConv": lambda in_channels=WIDTH, **options: gnn.GATConv(in_channels, 3, 2, **options),
    "GATv2Conv": lambda in_channels=WIDTH, **options: gnn.GATv2Conv(in_channels, 3, 2, **options),
    "TransformerConv": lambda in_channels=WIDTH, **options: gnn.TransformerConv(
        in_channels, 3, 2, **options
    ),
    "LGConv": gnn.LGConv,
    "SGConv": lambda **options: gnn.SGConv(WIDTH, 4, 2, **options),
    "APPNP": lambda **options: gnn.APPNP(3, 0.2, **options),
}
WEIGHTED = ["GCNConv", "GraphConv", "LGConv", "SGConv", "APPNP"]
BIPARTITE = [name for name in LAYERS if name == "GraphConv" or name not in WEIGHTED]


def floats(*shape, device):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()


def edges_of(sources, targets, device, loops=((1, 1), (3, 3), (1, 1))):
    """Unsorted, with repeats and self-loops. The last source and the last target have no edge."""
    pairs = [(i, j) for i in range(sources - 1) for j in range(targets - 1) if i != j]
    chosen = [pairs[k] for k in torch.randint(len(pairs), (3 * sources,))]
    edges = torch.tensor([*chosen, chosen[0], *loops])
    return edges[torch.randperm(len(edges))].T.contiguous().to(device)


def arguments_for(name, x, edges):
    if name == "GINEConv":
        return [x, edges, floats(edges.shape[1], WIDTH, device=edges.device)]
    return [x, edges]


def twins(layer, device):
    """Random parameters, since biases start at zero."""
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    stock = layer.to(device, torch.float64)
    return stock, accelerate(copy.deepcopy(stock))


def results(model, *args, **kwargs):
    """The outputs, and the gradients of the arguments and the parameters."""
    leaves = torch.utils._pytree.tree_leaves
    inputs = [*leaves((args, kwargs)), *model.parameters()]
    inputs = [x for x in inputs if getattr(x, "requires_grad", False)]
    outputs = leaves(model(*args, **kwargs))
    loss = sum(x.sin().sum() for x in outputs)
    return outputs, torch.autograd.grad(loss, inputs, allow_unused=True)


def assert_same(stock, ours, *args, status="accelerated", **kwargs):
    found, expected = results(ours, *args, **kwargs), results(stock, *args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert all(status in reason for reason in coverage(ours).values()), coverage(ours)

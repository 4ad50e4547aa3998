"""Accelerated layers give torch_geometric's results and gradients."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import paddle_ops
from tests.geometric.cases import (
    BIPARTITE,
    LAYERS,
    WEIGHTED,
    WIDTH,
    arguments_for,
    assert_same,
    edges_of,
    floats,
    gnn,
    results,
    twins,
)

pytestmark = pytest.mark.wiring
each_layer = pytest.mark.parametrize("name", LAYERS)
each_flow = pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])


@each_layer
@each_flow
def test_repeated_edges_self_loops_and_lone_nodes(name, flow, device):
    stock, ours = twins(LAYERS[name](flow=flow), device)
    x, edges = floats(9, WIDTH, device=device), edges_of(9, 9, device)
    for graph in (edges, edges, edges.flip(0), edges_of(9, 9, device, loops=()), edges[:, :0]):
        assert_same(stock, ours, *arguments_for(name, x, graph))
    assert_same(stock, ours, *arguments_for(name, floats(12, WIDTH, device=device), edges))
    assert_same(stock, ours, *arguments_for(name, x[:0], edges[:, :0]))


@each_layer
def test_nan_and_inf_reach_the_same_nodes(name, device):
    stock, ours = twins(LAYERS[name](), device)
    x = floats(9, WIDTH, device=device).detach()
    x[1, 0], x[3, 1] = torch.inf, torch.nan
    args = arguments_for(name, x, edges_of(9, 9, device))
    torch.testing.assert_close(ours(*args), stock(*args), equal_nan=True)


OPTIONS = {
    "GCNConv": "improved=True add_self_loops=False normalize=False bias=False cached=True "
    "aggr='mean' aggr='max'",
    "SAGEConv": "aggr='sum' aggr='max' aggr='min' normalize=True root_weight=False project=True",
    "GraphConv": "aggr='mean' aggr='max'",
    "GINConv": "train_eps=True aggr='mean'",
    "GINEConv": "train_eps=True edge_dim=6 aggr='mean' aggr='max'",
    "GATConv": "concat=False negative_slope=0.5 add_self_loops=False bias=False residual=True "
    "in_channels=(6,6) edge_dim=2",
    "GATv2Conv": "concat=False negative_slope=0.5 add_self_loops=False bias=False residual=True "
    "share_weights=True",
    "TransformerConv": "concat=False beta=True root_weight=False bias=False",
    "LGConv": "normalize=False",
    "SGConv": "add_self_loops=False cached=True",
    "APPNP": "add_self_loops=False normalize=False cached=True",
}


@pytest.mark.parametrize(
    ("name", "option"), [(name, x) for name in OPTIONS for x in OPTIONS[name].split()]
)
def test_options(name, option, device):
    """A second graph shows whether `cached` keeps the first."""
    stock, ours = twins(LAYERS[name](**eval(f"dict({option})")), device)
    x = floats(9, WIDTH, device=device)
    for _ in range(2):
        edges = edges_of(9, 9, device)
        assert_same(stock, ours, *arguments_for(name, x, edges))
        if name in WEIGHTED:
            assert_same(stock, ours, x, edges, floats(edges.shape[1], device=device).detach().exp())


@pytest.mark.parametrize("name", WEIGHTED)
@each_flow
def test_edge_weights_get_their_gradient(name, flow, device):
    stock, ours = twins(LAYERS[name](flow=flow), device)
    x, edges = floats(9, WIDTH, device=device), edges_of(9, 9, device, loops=((1, 1), (3, 3)))
    for _ in range(2):
        weights = floats(edges.shape[1], device=device).exp().detach().requires_grad_()
        assert_same(stock, ours, x, edges, edge_weight=weights)


def test_an_overwritten_self_loop_gets_its_true_gradient(device):
    _, ours = twins(LAYERS["GCNConv"](), device)
    x, edges = floats(3, WIDTH, device=device), torch.tensor([[1, 0, 1], [1, 1, 1]], device=device)
    weights = floats(3, device=device).exp().detach().requires_grad_()
    assert torch.autograd.gradcheck(lambda weights: ours(x, edges, weights), weights)
    assert (torch.autograd.grad(ours(x, edges, weights).sum(), weights)[0] == 0).tolist() == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize("name", BIPARTITE)
@pytest.mark.parametrize(("sources", "targets"), [(9, 6), (6, 9)])
def test_bipartite_graphs(name, sources, targets, device):
    options = {} if name.startswith("GIN") else {"in_channels": (WIDTH, 5)}
    stock, ours = twins(LAYERS[name](**options), device)
    x = (
        floats(sources, WIDTH, device=device),
        floats(targets, 5 if options else WIDTH, device=device),
    )
    edges = edges_of(sources, targets, device)
    assert_same(stock, ours, *arguments_for(name, x, edges))
    if name not in ("GATv2Conv", "TransformerConv"):
        for given in (x, (x[0], None)):
            assert_same(stock, ours, *arguments_for(name, given, edges), size=(sources, targets))


@each_layer
def test_second_derivatives(name, device):
    x = floats(9, WIDTH, device=device)
    args, found = arguments_for(name, x, edges_of(9, 9, device)), []
    for layer in twins(LAYERS[name](), device):
        (first,) = torch.autograd.grad(layer(*args).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), [x, *layer.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@each_layer
def test_autocast_gives_the_same_dtype(name, device):
    stock, ours = (layer.float() for layer in twins(LAYERS[name](), device))
    args = arguments_for(name, floats(9, WIDTH, device=device), edges_of(9, 9, device))
    args = [x.float() if x.is_floating_point() else x for x in args]
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(*args), stock(*args), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv", "APPNP"])
def test_dropout_keeps_the_mean_and_ends_with_training(name, device):
    layer = gnn.APPNP(1, 0.2, dropout=0.5) if name == "APPNP" else LAYERS[name](dropout=0.5)
    stock, ours = twins(layer, device)
    x, edges, copies = floats(9, WIDTH, device=device), edges_of(9, 9, device), 2000
    many = torch.cat([edges + 9 * i for i in range(copies)], 1)
    samples = ours(x.repeat(copies, 1), many).unflatten(0, (copies, 9))
    assert_same(stock.eval(), ours.eval(), x, edges)
    assert samples.std(0).max() > 0.1
    assert (
        (samples.mean(0) - stock(x, edges)).abs() <= 5 * samples.std(0) / copies**0.5 + 1e-9
    ).all()


def test_sequential_and_hetero_conv(device):
    x, edges = floats(9, WIDTH, device=device), edges_of(9, 9, device)
    steps = [
        (LAYERS["GATConv"](), "x, e -> x"),
        torch.nn.Tanh(),
        (LAYERS["GCNConv"](), "x, e -> x"),
    ]
    assert_same(*twins(gnn.Sequential("x, e", steps), device), x, edges)

    kinds = {
        ("a", "to", "a"): "GCNConv",
        ("a", "to", "b"): "SAGEConv",
        ("b", "to", "a"): "GraphConv",
    }
    model = gnn.HeteroConv({kind: LAYERS[name]() for kind, name in kinds.items()})
    graphs = dict(zip(kinds, (edges, edges_of(9, 6, device), edges_of(6, 9, device))))
    stock, ours = twins(model, device)
    assert_same(stock, ours, {"a": x, "b": floats(6, WIDTH, device=device)}, graphs)
    assert len(paddle_ops.geometric.coverage(ours)) == 3


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GIN", "GAT"])
def test_ready_made_models(name, device):
    model = getattr(gnn, name)(WIDTH, 8, num_layers=2)
    assert_same(*twins(model, device), floats(9, WIDTH, device=device), edges_of(9, 9, device))


def test_lazy_layers_and_to_hetero(device):
    kinds = [("a", "to", "b"), ("b", "to", "a")]
    stock = gnn.to_hetero(gnn.GraphSAGE(-1, 4, 2), (["a", "b"], kinds)).to(device, torch.float64)
    ours = paddle_ops.geometric.accelerate(copy.deepcopy(stock))
    x = {"a": floats(9, WIDTH, device=device), "b": floats(6, 5, device=device)}
    graphs = dict(zip(kinds, (edges_of(9, 6, device), edges_of(6, 9, device))))
    ours(x, graphs)
    stock.load_state_dict(ours.state_dict())
    assert_same(stock, ours, x, graphs)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict({name: make() for name, make in LAYERS.items()})

    def forward(self, x, edges, weights, features):
        extra = dict.fromkeys(WEIGHTED[1:], (weights,)) | {"GINEConv": (features,)}
        return [layer(x, edges, *extra.get(name, ())) for name, layer in self.layers.items()]


def test_one_compiled_graph_serves_every_layer_and_batch(device):
    torch.compiler.reset()
    stock, ours = twins(Everything(), device)
    backend = CompileCounterWithBackend("aot_eager")
    compiled, counts = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True), []
    for nodes in (9, 14, 14):
        edges = edges_of(nodes, nodes, device, loops=((1, 1), (3, 3)))
        weights = floats(edges.shape[1], device=device).exp().detach().requires_grad_()
        features = floats(edges.shape[1], WIDTH, device=device)
        assert_same(stock, compiled, floats(nodes, WIDTH, device=device), edges, weights, features)
        counts.append(backend.frame_count)
    assert counts == counts[:1] * 3


def test_inductor(device):
    torch.compiler.reset()
    steps = [(LAYERS[name](), "x, e -> x") for name in ("GATv2Conv", "GCNConv")]
    stock, ours = twins(gnn.Sequential("x, e", steps), device)
    compiled, x = torch.compile(ours, fullgraph=True), floats(9, WIDTH, device=device)
    edges = edges_of(9, 9, device)
    for _ in range(2):
        assert_same(stock, compiled, x, edges.copy_(edges_of(9, 9, device)))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_transforms_checkpointing_and_export(name, device):
    stock, ours = twins(LAYERS[name](), device)
    x, edges = floats(2, 9, WIDTH, device=device), edges_of(9, 9, device)
    per_sample = torch.vmap(torch.func.grad(lambda x: ours(x, edges).sin().sum()))(x)
    expected = [results(stock, sample, edges) for sample in x]
    torch.testing.assert_close(list(per_sample), [gradients[0] for _, gradients in expected])

    out = torch.utils.checkpoint.checkpoint(ours, x[0], edges, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(out.sin().sum(), x)[0][0], expected[0][1][0])

    program, other = torch.export.export(ours, (x[0].detach(), edges)), edges_of(9, 9, device)
    torch.testing.assert_close(program.module()(x[1], other), stock(x[1], other))


def test_an_edge_out_of_range_is_named():
    x, edges = floats(3, WIDTH, device="cpu"), torch.tensor([[0, 1], [1, 3]])
    with pytest.raises(IndexError, match=r"edge_index\[1\]\[1\] is 3"):
        twins(LAYERS["GCNConv"](), "cpu")[1](x, edges)

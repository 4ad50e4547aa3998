"""What runs the stock code, how models are saved, and when a pattern is reused."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch

from tests.geometric.cases import (
    LAYERS,
    WIDTH,
    accelerate,
    assert_same,
    coverage,
    edges_of,
    floats,
    gnn,
    twins,
)

pytestmark = pytest.mark.wiring


@pytest.fixture
def given(device):
    return floats(9, WIDTH, device=device), edges_of(9, 9, device)


def doubled_message(self, x_j):
    return 2 * x_j


class Doubling(gnn.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


@pytest.mark.parametrize(
    ("make", "status"),
    [
        (lambda: Doubling(WIDTH, 4), "Doubling is not a covered class"),
        (lambda: gnn.ChebConv(WIDTH, 4, 2), "ChebConv is not a covered class"),
        (lambda: gnn.SAGEConv(WIDTH, 4, "std"), "aggr='std'"),
        (lambda: gnn.SAGEConv(WIDTH, 4, ["sum", "mean"]), "aggr=['sum', 'mean']"),
        (lambda: gnn.GATConv(WIDTH, 4, aggr="mean"), "aggr='mean'"),
        (lambda: gnn.GCNConv(WIDTH, 4, decomposed_layers=2), "decomposed_layers"),
    ],
)
def test_other_layers_and_options_run_their_own_code(make, status, given, device):
    assert_same(*twins(make(), device), *given, status=status)


def test_other_calls_run_the_stock_code(given, device):
    (x, edges), (stock, ours) = given, twins(LAYERS["SAGEConv"](), device)
    assert_same(stock, ours, torch.stack([x, -x]), edges, status="x is not")
    adjacency = torch.eye(9, dtype=x.dtype, device=device).roll(1, 0).to_sparse_csr()
    assert_same(*twins(LAYERS["GINConv"](), device), x, adjacency, status="edge_index is not")
    with pytest.raises(ValueError, match="expected size 10"):
        ours(x, edges, size=(10, 10))
    assert_same(stock, ours, x, edges)

    features = floats(edges.shape[1], 2, device=device)
    for name in ("GATConv", "GATv2Conv", "TransformerConv"):
        assert_same(*twins(LAYERS[name](edge_dim=2), device), *given, features, status="edge feat")
        options = {"return_attention_weights": True, "status": "return_attention_weights"}
        assert_same(*twins(LAYERS[name](), device), *given, **options)

    backwards = twins(LAYERS["SAGEConv"](flow="target_to_source"), device)
    assert_same(*backwards, (x, x.flip(0)), edges)
    assert_same(*backwards, (x, None), edges, size=(9, 12), status="flow=")


@pytest.mark.parametrize(
    "register",
    [
        lambda layer, hook: layer.register_message_forward_hook(hook),
        lambda layer, hook: layer.register_aggregate_forward_hook(hook),
        lambda layer, hook: layer.register_propagate_forward_hook(hook),
        lambda layer, hook: layer.aggr_module.register_forward_hook(hook),
    ],
)
def test_a_hook_counts_while_it_is_there(register, given, device):
    layers = twins(LAYERS["GCNConv"](), device)
    handles = [register(layer, lambda module, inputs, out: out.sin()) for layer in layers]
    assert_same(*layers, *given, status="hook")
    for handle in handles:
        handle.remove()
    assert_same(*layers, *given)


def test_patched_methods_run(given, device, monkeypatch):
    layers = twins(LAYERS["SAGEConv"](), device)
    for layer in layers:
        layer.message = doubled_message.__get__(layer)
    assert_same(*layers, *given, status="its message was replaced")
    layers = twins(LAYERS["SAGEConv"](), device)
    monkeypatch.setattr(gnn.SAGEConv, "message", doubled_message)
    for ours in (layers[1], accelerate(copy.deepcopy(layers[0]))):
        assert_same(layers[0], ours, *given, status="SAGEConv.message was replaced")


def test_a_version_with_an_unknown_option_runs_its_own_code(monkeypatch):
    layer = gnn.LGConv()
    monkeypatch.setattr(gnn.LGConv, "__init__", lambda self, normalize, scale, **kwargs: None)
    assert coverage(accelerate(layer)) == {"": "this version of LGConv differs in scale"}


def test_an_explanation_sees_the_messages(given, device):
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    layers, mask = twins(LAYERS["GCNConv"](), device), floats(given[1].shape[1], device=device)
    for layer in layers:
        set_masks(layer, mask, given[1])
    assert_same(*layers, *given, status="explain")
    for layer in layers:
        clear_masks(layer)
    assert_same(*layers, *given)


def stack():
    names = "GATConv", "GATv2Conv", "LGConv", "APPNP", "TransformerConv", "SAGEConv"
    return gnn.Sequential("x, e", [(LAYERS[name](), "x, e -> x") for name in names])


def test_what_is_saved_is_the_stock_model(given, device):
    stock, ours = twins(stack(), device)
    assert_same(stock, ours, *given)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(stock) and isinstance(ours[0], gnn.GATConv)
    saved = pickle.dumps(torch.nn.ModuleList(ours.children()))
    assert b"paddle_ops" not in saved
    assert list(map(type, pickle.loads(saved))) == list(map(type, stock.children()))
    assert_same(stock[0], accelerate(pickle.loads(saved))[0], *given)
    assert_same(stock, copy.deepcopy(ours), *given)
    assert_same(stock, accelerate(ours), *given)
    assert coverage(type(ours[2])(normalize=False)) == {"": "accelerated"}


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_gets_the_stock_layer(given, device):
    stock, ours = twins(LAYERS["SAGEConv"](), device)
    torch.testing.assert_close(torch.jit.script(ours)(*given), stock(*given))


@pytest.fixture(params=["as it is", "as on CUDA"])
def graphs(request, monkeypatch):
    from paddle_ops.sparse import edge_lists as graphs

    if request.param == "as on CUDA":
        monkeypatch.setattr(graphs, "reading_waits", lambda x: True)
    return graphs


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or function(*args))
    return calls


def test_patterns_follow_the_contents(graphs, given, device, monkeypatch):
    (x, edges), (stock, ours) = given, twins(stack(), device)
    is_general = graphs.reading_waits(edges)
    sorts = counted(monkeypatch, graphs, "compressed" if is_general else "_sort_edges")
    # With self-loops, which attention and the normalised sums share, and without.
    for graph in (edges, edges.clone(), edges.T.contiguous().T):
        assert_same(stock, ours, x, graph)
        assert len(sorts) == 2
    original = edges.clone()
    edges.data.copy_(edges_of(9, 9, device))  # A write that torch does not count.
    for graph in (edges, original, edges):
        assert_same(stock, ours, x, graph)
        assert len(sorts) == 4
    torch.testing.assert_close(ours(x, edges.int()), stock(x, edges))


def test_old_graphs_are_freed(graphs, given, device, monkeypatch):
    ours, seen, find = twins(stack(), device)[1], weakref.WeakSet(), graphs.GraphStore.find
    monkeypatch.setattr(graphs.GraphStore, "find", lambda *a: seen.add(g := find(*a)) or g)
    for _ in range(5):
        ours(given[0], edges_of(9, 9, device))
    assert len(seen) == 2
    ours.cpu()
    gc.collect()
    assert not seen


class Rewiring(torch.nn.Module):
    def __init__(self, alias):
        super().__init__()
        self.layer, self.alias = gnn.LGConv(), alias

    def forward(self, x, edges):
        edges = edges.clone()
        x = self.layer(x, edges)
        self.alias(edges).copy_(edges.flip(0))
        return self.layer(x, edges)


def test_edges_that_change_within_a_pass(graphs, given, device):
    stock, ours = twins(Rewiring(lambda edges: edges), device)
    with torch.no_grad():
        torch.testing.assert_close(ours(*given), stock(*given))
        if device == "cpu" and graphs.reading_waits(given[1]):
            with pytest.raises(RuntimeError, match="edge_index changed between two layers"):
                accelerate(Rewiring(lambda edges: edges.data))(*given)


def test_a_graph_first_seen_under_inference_mode_trains(graphs, given, device):
    stock, ours = twins(stack(), device)
    with torch.inference_mode():
        ours(given[0], given[1].clone())
    assert_same(stock, ours, *given)


@pytest.mark.parametrize("graphs", ["as on CUDA"], indirect=True)
def test_a_pass_reads_one_comparison(graphs, given, device, monkeypatch):
    ours = twins(stack(), device)[1]
    ours(*given)
    reads = counted(monkeypatch, torch.Tensor, "tolist")
    for passes, edges in enumerate((given[1], edges_of(9, 9, device), given[1]), 1):
        ours(given[0], edges)
        assert len(reads) == passes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_waits_for_the_gpu_once():
    ours, x = twins(stack(), "cuda")[1], floats(9, WIDTH, device="cuda")
    first, second = edges_of(9, 9, "cuda"), edges_of(9, 9, "cuda")
    ours(x, first).sum().backward()
    for edges in (first, second):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                ours(x, edges).sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(x.message) for x in caught) == 1

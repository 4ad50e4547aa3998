import pytest
import torch
import torch.nn.functional as F

from examples.graph_models import GAT, GCN, with_self_loops
from paddle_ops import SparseMatrix

pytestmark = pytest.mark.wiring


def dense_gcn(model, x, edges):
    scale = edges.sum(1).double().rsqrt()
    graph = scale[:, None] * edges * scale
    x = F.relu(graph @ x @ model.first.weight + model.first.bias)
    return graph @ x @ model.second.weight + model.second.bias


def dense_gat(model, x, edges):
    def attend(layer, x):
        h = (x @ layer.weight).unflatten(1, layer.source.shape)
        scores = F.leaky_relu((h * layer.target).sum(2)[:, None] + (h * layer.source).sum(2), 0.2)
        attention = scores.masked_fill(~edges[..., None], -torch.inf).softmax(1)
        return torch.einsum("ijh,jhn->ihn", attention, h).flatten(1) + layer.bias

    return attend(model.second, F.elu(attend(model.first, x)))


@pytest.mark.parametrize(("network", "dense"), [(GCN, dense_gcn), (GAT, dense_gat)])
def test_models_equal_their_dense_formulas(network, dense, device):
    edges = torch.rand(12, 12, device=device) < 0.3
    x = torch.randn(12, 5, dtype=torch.float64, device=device).relu()
    model = network(5, 3).to(device, torch.float64).eval()
    graph = model.prepare(SparseMatrix.from_dense(edges.float())).to(torch.float64)

    def with_gradients(logits):
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    expected = with_gradients(dense(model, x, edges.clone().fill_diagonal_(True)))
    for features in (x, SparseMatrix.from_dense(x)):
        actual = with_gradients(model(features, graph))
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)  # float32 edge weights


@pytest.mark.parametrize("network", [GCN, GAT])
def test_models_equal_their_twins_in_torch_geometric(network, device):
    pytest.importorskip("torch_geometric")
    from examples.stock_graph_models import StockGAT, StockGCN

    ours = network(5, 3).to(device).eval()
    stock = (StockGCN if network is GCN else StockGAT)(5, 3).to(device).eval()
    with torch.no_grad():
        for layer, twin in ((ours.first, stock.first), (ours.second, stock.second)):
            twin.lin.weight.copy_(layer.weight.T)
            if network is GAT:
                twin.att_src.copy_(layer.source)
                twin.att_dst.copy_(layer.target)
    adjacency = SparseMatrix.from_dense((torch.rand(12, 12, device=device) < 0.3).float())
    x = SparseMatrix.from_dense(torch.randn(12, 5, device=device).relu())
    torch.testing.assert_close(ours(x, ours.prepare(adjacency)), stock(x, stock.prepare(adjacency)))


def test_adjacency_must_be_square():
    with pytest.raises(ValueError, match="expected a square matrix"):
        with_self_loops(SparseMatrix.from_dense(torch.ones(2, 3)))

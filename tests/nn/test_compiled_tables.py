"""torch.compile around lookups whose gradients are sparse."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from paddle_ops import embedding_bag, nn, optim

pytestmark = pytest.mark.wiring
HEIGHTS = range(5, 17)  # More shapes than Dynamo would compile one function for.


@pytest.fixture(autouse=True)
def _strict_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


class Bags(torch.nn.ModuleList):
    def __init__(self):
        super().__init__(nn.EmbeddingBag(height, 4, sparse=True) for height in HEIGHTS)

    def forward(self, ids):
        return torch.cat([bag(ids[:, [i]]) for i, bag in enumerate(self)], 1)


class Dlrm(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.bottom, self.tables = torch.nn.Linear(3, 4), tables
        self.top = torch.nn.Linear((len(HEIGHTS) + 1) ** 2, 1)

    def forward(self, dense, ids):
        vectors = torch.cat([self.bottom(dense).relu(), self.tables(ids)], 1).unflatten(1, (-1, 4))
        return self.top((vectors @ vectors.mT).flatten(1))


def collection():
    return nn.EmbeddingBagCollection(HEIGHTS, 4)


def batch(device):
    return torch.randn(6, 3, device=device), torch.randint(5, (6, len(HEIGHTS)), device=device)


@pytest.mark.parametrize(
    ("tables", "in_backward"),
    [(collection, True), (collection, False), (Bags, True)],
)
def test_the_dense_layers_compile_on_both_sides_of_one_break(tables, in_backward, device):
    model, backend = Dlrm(tables()).to(device), CompileCounterWithBackend("aot_eager")
    twin, batches = copy.deepcopy(model), [batch(device) for _ in range(2)]
    for run in (torch.compile(model, backend=backend), twin):
        optimizer = optim.SGD(run.parameters(), lr=0.01)
        if in_backward:
            optim.update_in_backward(run, optimizer)
        for given in batches:
            optimizer.zero_grad()
            run(*given).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    linears = [sum("linear" in str(n.target) for n in g.graph.nodes) for g in backend.graphs]
    assert [count for count in linears if count] == [1, 1]
    assert len(linears) <= 2 + (tables is Bags)  # Some versions of torch give the loop a graph too.


@pytest.mark.parametrize("tables", [collection, Bags])
def test_inference_takes_one_graph(tables, device):
    model, given = Dlrm(tables()).to(device), batch(device)
    with torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(*given), model(*given))


def test_a_bag_compiles_by_itself():
    bag, ids = nn.EmbeddingBag(5, 2), torch.tensor([[4, 0]])
    for function, arguments in [(bag, (ids,)), (embedding_bag, (ids, bag.weight))]:
        backend = CompileCounterWithBackend("eager")
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        assert torch.equal(compiled(*arguments), bag(ids)) and backend.frame_count == 1

"""The operator behind SparseLinear, which takes a batch in tiles or transposes it whole."""

import itertools

import pytest
import torch

from paddle_ops.sparse.linear import Linear
from tests.sequence.compare import BROADCASTS, LAYOUTS, assert_matches, assert_reproducible
from tests.sparse.graphs import FORMATS, graph_of, hub_graph, small_graph
from tests.support import DTYPES, EMULATED, assert_rounded_once, exact, thinned


def routes(graph):
    def ours(values, x, bias):
        return Linear(values, x, bias, graph.pattern.pattern).apply()

    def dense(values, x, bias):
        weight = values.new_zeros(graph.pattern.shape)
        weight = weight.index_put((graph.rows, graph.cols), values, accumulate=True)
        return x @ weight.T if bias is None else x @ weight.T + bias

    return ours, dense


def operands(graph, batch, **kwargs):
    outputs, inputs = graph.pattern.shape
    return [exact(*shape, **kwargs) for shape in [(graph.nnz,), (*batch, inputs), (outputs,)]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_any_batch_with_and_without_bias(form, dtype, device):
    graph = hub_graph(form, device)
    for batch in thinned([(), (0,), (2, 4), (1,), (1, 1), (2, 0), (3,), (33,), (5, 1, 26)], 2):
        values, x, bias = operands(graph, batch, dtype=dtype, device=device)
        assert_matches(*routes(graph), values, x, bias)
        assert_matches(*routes(graph), values, x, None)


@pytest.mark.parametrize("batch", [(), (1,), (4,), (2, 4)], ids=str)
def test_any_layout(batch, device):
    graph = small_graph("coo", device)
    for layout in LAYOUTS + BROADCASTS:
        assert_matches(*routes(graph), *operands(graph, batch, device=device), layout=layout)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (1, 1)], ids=str)
@pytest.mark.parametrize("batch", [(), (2,), (0,)], ids=str)
def test_a_weight_without_entries(shape, batch, device):
    none = torch.zeros(0, dtype=torch.int64)
    graph = graph_of(none, none, shape, "csr", device)
    assert_matches(*routes(graph), *operands(graph, batch, device=device))


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:], ids=str)
@pytest.mark.parametrize("samples", [3, 70])
def test_each_choice_of_gradients(needs, samples, device):
    graph = small_graph("csr", device)
    given, grad, results = operands(graph, (2, samples)), exact(2, samples, 5), []
    for route, place in zip(routes(graph), (device, "cpu")):
        leaves = [x.to(place, copy=True).requires_grad_(need) for x, need in zip(given, needs)]
        wanted = itertools.compress(leaves, needs)
        results.append(torch.autograd.grad(route(*leaves), list(wanted), grad.to(place)))
    for actual, expected in zip(*results, strict=True):
        assert_rounded_once(actual, expected)


@pytest.mark.wiring
def test_a_large_batch_gives_the_same_on_any_number_of_threads(device):
    graph = graph_of(*torch.randint(400, (2, 8000)), (400, 400), "coo", device)
    given = operands(graph, (300,), device=device)
    assert_matches(*routes(graph), *given)
    assert_reproducible(routes(graph)[0], *map(torch.randn_like, given))


@pytest.mark.skipif(EMULATED, reason="only the CPU has tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_tiles_with_every_kind_of_edge(form, dtype, choices):
    taken = choices("tiles=1")
    for shape, nnz in [((1, 1), 3), ((16, 32), 64), ((37, 21), 500), ((70, 3), 9)]:
        graph = graph_of(*(torch.randint(size, (nnz,)) for size in shape), shape, form, "cpu")
        for samples in (1, 17, 64, 330):
            assert_matches(*routes(graph), *operands(graph, (samples,), dtype=dtype))
    for layout in LAYOUTS + BROADCASTS:
        assert_matches(*routes(graph), *operands(graph, (70,), dtype=dtype), layout=layout)
    assert "tiles=1" in taken()


@pytest.mark.skipif(EMULATED, reason="only the CPU has tiles")
@pytest.mark.parametrize(("samples", "tiles"), [(8, 0), (512, 1)])
def test_only_large_batches_are_taken_in_tiles(samples, tiles, choices):
    graph, taken = small_graph("csr", "cpu"), choices()
    routes(graph)[0](*operands(graph, (samples,)))
    assert f"tiles={tiles}" in taken()

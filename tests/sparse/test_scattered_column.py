"""A transpose times one column, which the CPU computes without forming the transpose."""

from functools import partial

import pytest
import torch

from paddle_ops import SparseMatrix, embedding_bag, matmul
from paddle_ops.segments import plans
from tests.sequence.compare import BROADCASTS, LAYOUTS, assert_gradcheck, assert_reproducible
from tests.sparse.graphs import graph_of, hub_graph
from tests.sparse.test_matmul import assert_multiplies, product_of, reference_of
from tests.support import DTYPES, EMULATED, assert_rounded_once, exact

pytestmark = pytest.mark.skipif(EMULATED, reason="only the CPU has this route")
# A CSC product takes the route forward, and a CSR one backward.
either_direction = pytest.mark.parametrize("form", ["csr", "csc"])


def square_graph(form, entries, side=37):
    """The first, the last and a middle row and column are empty."""
    used = torch.tensor([i for i in range(1, side - 1) if i != 5])
    rows, cols = used[torch.randint(len(used), (2, entries))]
    return graph_of(rows, cols, (side, side), form, "cpu")


@either_direction
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("entries", [300, 4099, 140_003])
def test_products_and_gradients(entries, dtype, form):
    graph, draw = square_graph(form, entries), partial(exact, dtype=dtype)
    values, x = draw(entries), draw(37, 1)
    x[[0, 5, 36]] = torch.nan
    assert_multiplies(graph, values, x)
    assert_multiplies(graph, None, x)
    assert_reproducible(product_of(graph), torch.randn_like(values), torch.randn_like(x))


@either_direction
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_long_rows_in_any_layout(reduce, form):
    graph = hub_graph(form, "cpu")
    for layout in (*LAYOUTS, *BROADCASTS):
        assert_multiplies(graph, exact(graph.nnz), exact(11, 1), reduce, layout=layout)


@either_direction
def test_derivatives(form):
    graph, draw = square_graph(form, 70, side=8), partial(exact, dtype=torch.float64)
    assert_gradcheck(product_of(graph), draw(70), draw(8, 1))


@either_direction
def test_a_training_step_builds_no_transpose(form, monkeypatch, choices):
    graph, chosen = square_graph(form, 300), choices()
    monkeypatch.delattr(plans, "_transpose_pattern")
    values, x = exact(300).requires_grad_(), exact(37).requires_grad_()
    matrix = graph.pattern.with_values(values)
    matmul(matrix, x).sum().backward()
    assert "scatter=1" in chosen()
    assert_rounded_once(x.grad, matrix.to_dense().double().sum(0))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_out(dtype, accumulate):
    graph, draw = square_graph("csc", 300), partial(exact, dtype=dtype)
    values, x, out = draw(300), draw(37, 1), draw(37, 1)
    expected = reference_of(graph)(values.double(), x.double()) + accumulate * out.double()
    matmul(graph.pattern.with_values(values), x, out=out, accumulate=accumulate)
    assert_rounded_once(out, expected)


def test_a_long_sum_stays_accurate():
    count = 2**21
    matrix = SparseMatrix.csc(torch.arange(count + 1), torch.zeros(count).int(), None, (1, count))
    assert_rounded_once(matrix @ torch.full((count,), 0.1), torch.tensor([0.1]).double() * count)


def test_padding_ids_get_no_gradient():
    ids, weights, table = torch.randint(5, (20, 9)), exact(20, 9), exact(5, 1)
    inputs, grad = (table.requires_grad_(), weights.requires_grad_()), exact(20, 1)
    options = {"mode": "sum", "per_sample_weights": weights, "padding_idx": 2}
    ours, stock = (
        torch.autograd.grad(bag(ids, table, **options), inputs, grad)
        for bag in (embedding_bag, torch.nn.functional.embedding_bag)
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_an_index_out_of_range_is_named_and_leaves_out_alone():
    pattern, out = square_graph("csc", 4099).pattern.pattern, torch.ones(37)
    for position in (0, 7, 8, 1023, 2050, 4098):
        for bad in (-1, 37):
            indices = pattern.indices.clone()
            indices[position] = bad
            matrix = SparseMatrix(pattern._replace(indices=indices), exact(4099))
            with pytest.raises(IndexError, match=rf"indices\[{position}\] is {bad},"):
                matmul(matrix, exact(37), out=out)
            assert out.eq(1).all()

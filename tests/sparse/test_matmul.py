from functools import partial
from itertools import product

import pytest
import torch

from paddle_ops import SparseMatrix, matmul
from tests import reference
from tests.sequence.compare import (
    BROADCASTS,
    LAYOUTS,
    WIDTHS,
    assert_gradcheck,
    assert_matches,
    assert_reproducible,
    largest_allocation,
    with_gradients,
)
from tests.sparse.graphs import FORMATS, graph_of, hub_graph, small_graph
from tests.support import CHUNK, DTYPES, EMULATED, assert_near, assert_rounded_once, exact, thinned

REDUCTIONS = ["sum", "mean", "max", "min"]


def product_of(graph, reduce="sum"):
    return lambda values, x: matmul(graph.pattern.with_values(values), x, reduce=reduce)


def reference_of(graph, reduce="sum"):
    height = graph.pattern.shape[0]
    return lambda values, x: reference.spmm(graph.rows, graph.cols, values, height, x, reduce)


def assert_multiplies(graph, values, x, reduce="sum", **options):
    compare = assert_near if reduce == "mean" else assert_rounded_once
    functions = product_of(graph, reduce), reference_of(graph, reduce)
    assert_matches(*functions, values, x, compare=compare, **options)


def _flipped(x, flip):
    return x.transpose(0, -1) if flip else x


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_either_side_with_every_transpose(form, reduce, device):
    graph = small_graph(form, device)
    shapes = [(None, (3,)), ((), (3,)), ((), ()), ((2,), (2, 3)), (None, (2, 3))]
    for (heads, columns), *flags in thinned(product(shapes, *[[False, True]] * 3), 3):
        _assert_combination(graph, reduce, heads, columns, *flags)


def _assert_combination(graph, reduce, heads, columns, on_right, trans_a, trans_b):
    """`x @ m` is the transpose of `m.T @ x.T`, so the reference only multiplies from the left."""
    flip_sparse, flip_dense = (not trans_b, not trans_a) if on_right else (trans_a, trans_b)
    rows, cols = (graph.cols, graph.rows) if flip_sparse else (graph.rows, graph.cols)
    height, inner = graph.pattern.shape[:: -1 if flip_sparse else 1]

    def ours(values, x):
        operands = [graph.pattern.with_values(values), x][:: -1 if on_right else 1]
        return matmul(*operands, trans_a=trans_a, trans_b=trans_b, reduce=reduce)

    def theirs(values, x):
        x = _flipped(x, flip_dense) if columns else x[:, None]
        out = reference.spmm(rows, cols, values, height, x, reduce)
        return _flipped(out, on_right) if columns else out[:, 0]

    device = graph.pattern.device
    values = None if heads is None else exact(graph.nnz, *heads, device=device)
    x = _flipped(exact(inner, *columns, device=device), flip_dense).contiguous()
    assert_matches(ours, theirs, values, x, compare=assert_near)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_widths(reduce, dtype, device):
    graph = small_graph("csr", device)
    draw = partial(exact, dtype=dtype, device=device)
    for width in WIDTHS:
        assert_multiplies(graph, draw(graph.nnz), draw(7, width), reduce)


@pytest.mark.skipif(EMULATED, reason="only the CPU prefetches")
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_widths_with_operands_large_enough_to_be_prefetched(reduce, device):
    for width in (1, 2, 3, 4, 7, 8, 15, *range(16, 129, 16), 130):
        size = 2**18 // width + 1
        tall = product_of(small_graph("csr", device, (size, size)), reduce)

        def padded(values, x, tall=tall, size=size):
            return tall(values, torch.nn.functional.pad(x, (0, 0, 0, size - 7)))[:5]

        inputs = exact(10, device=device), exact(7, width, device=device)
        assert_matches(padded, reference_of(small_graph("csr", "cpu"), reduce), *inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_long_rows_and_columns(reduce, dtype, device):
    draw = partial(exact, dtype=dtype, device=device)
    shapes = [(5,), (16,), (3, 5), (2, 8)]
    for form, shape in thinned(product(FORMATS, shapes), 5):
        graph = hub_graph(form, device)
        assert_multiplies(graph, draw(graph.nnz, *shape[:-1]), draw(11, *shape), reduce)
    assert_multiplies(graph, None, draw(11, 8), reduce)


@pytest.mark.skipif(EMULATED, reason="only the CPU copies slabs of columns")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_wide_operands_that_are_read_many_times(reduce, dtype, device):
    size, draw = 1600, partial(exact, dtype=dtype, device=device)
    rows, cols = torch.randint(size, (2, 17 * size))
    rows[:CHUNK], cols[-CHUNK:] = 5, 7
    graph = graph_of(rows, cols, (size, size), "coo", device)
    for width in (50, 300):
        assert_multiplies(graph, draw(graph.nnz), draw(size, width), reduce)


@pytest.mark.skipif(EMULATED, reason="only the CPU streams its stores")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_results_large_enough_to_be_streamed(dtype, device):
    size, draw = 2**14, partial(exact, dtype=dtype, device=device)
    rows, cols = (torch.rand(2, 20_000) ** 4 * size).long()
    graph = graph_of(rows, cols, (size, size), "coo", device)
    for reduce in ("sum", "max"):
        assert_multiplies(graph, draw(graph.nnz), draw(size, 160), reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_each_gradient_alone(reduce, device):
    graph = hub_graph("coo", device)
    values, x = exact(graph.nnz, device=device), exact(11, 20, device=device)
    ours, theirs = product_of(graph, reduce), reference_of(graph, reduce)
    assert_matches(partial(ours, x=x), partial(theirs, x=x), values, compare=assert_near)
    assert_matches(partial(ours, values), partial(theirs, values), x, compare=assert_near)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_any_strides_and_alignment(reduce, device):
    graph = small_graph("csr", device)
    for layout, heads in product(LAYOUTS + BROADCASTS, [(), (2,)]):
        inputs = exact(10, *heads, device=device), exact(7, *heads, 8, device=device)
        assert_multiplies(graph, *inputs, reduce, layout=layout)
    m = graph.pattern.with_values(exact(10, device=device))
    for layout in LAYOUTS + BROADCASTS:
        vector = layout(exact(7, device=device))
        expected = matmul(m, vector.contiguous(), reduce=reduce)
        assert torch.equal(matmul(vector, m.T, reduce=reduce), expected)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_empty_shapes(reduce, device):
    none = torch.zeros(0, dtype=torch.int64)
    for form, shape in product(FORMATS, [(0, 0), (0, 3), (3, 0), (2, 3)]):
        inputs = exact(0, device=device), exact(shape[1], 4, device=device)
        assert_multiplies(graph_of(none, none, shape, form, device), *inputs, reduce)
    graph = small_graph("coo", device)
    for shape in [(0,), (2, 0), (0, 3)]:
        inputs = exact(10, *shape[:-1], device=device), exact(7, *shape, device=device)
        assert_multiplies(graph, *inputs, reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nan_in_unreferenced_rows_goes_nowhere(reduce, device):
    f = product_of(small_graph("csr", device), reduce)
    values, x, grad = (exact(*shape, device=device) for shape in [(10,), (7, 19), (5, 19)])
    clean = with_gradients(f, [values, x], grad)
    x[3], x[6], grad[0], grad[4] = torch.nan, torch.inf, torch.nan, torch.inf
    torch.testing.assert_close(with_gradients(f, [values, x], grad), clean, rtol=0, atol=0)


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_extremes_with_ties_losers_and_nan(reduce, sign, device):
    f = product_of(graph_of(*torch.tensor([[0, 0, 0], [2, 0, 1]]), (2, 3), "coo", device), reduce)
    values = torch.ones(3, device=device)
    x = sign * torch.tensor([[-4.0], [-torch.inf], [-4.0]], device=device)
    out, by_values, by_x = with_gradients(f, [values, x], torch.ones_like)
    assert out.flatten().tolist() == [-4 * sign, 0]
    assert by_values.tolist() == [-4 * sign, 0, 0]
    assert by_x.flatten().tolist() == [0, 0, 1]
    x[0] = torch.nan
    assert f(values, x).isnan().flatten().tolist() == [True, False]


@pytest.mark.parametrize(
    ("indices", "result", "gradient"), [([1, 0], 11, [10, 1]), ([1, 1], 20, [10, 10])]
)
def test_unsorted_and_repeated_columns(indices, result, gradient, device):
    values = torch.ones(2, device=device, requires_grad=True)
    pattern = SparseMatrix.csr([0, 2], indices, None, (1, 2)).to(device)
    out = pattern.with_values(values) @ torch.tensor([[1.0], [10.0]], device=device)
    out.backward()
    assert (out.item(), values.grad.tolist()) == (result, gradient)


def test_100_000_bfloat16_ones_round_once(device):
    ones = torch.ones(100_000, dtype=torch.bfloat16, device=device)
    row = SparseMatrix.from_dense(ones[None])
    assert (row @ ones[:, None]).item() == 99_840
    assert (ones[None] @ row.with_values(None).T).item() == 99_840


@pytest.mark.wiring
def test_the_gradient_of_values_takes_memory_in_proportion_to_the_entries():
    size, nnz = 100_000, 500_000
    graph = graph_of(*torch.randint(size, (2, nnz)), (size, size), "coo", "cpu")
    values, x = exact(nnz).requires_grad_(), exact(size, 16)
    largest = largest_allocation(lambda: product_of(graph)(values, x).sum().backward())
    assert largest == x.nbytes
    assert torch.equal(values.grad, x.sum(1)[graph.cols])


@pytest.mark.skipif(EMULATED, reason="the emulator runs one thread at a time")
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_results_do_not_depend_on_the_thread_count(reduce, device):
    rows, cols = (torch.rand(2, 40_000) ** 4 * 500).long()

    def build_and_multiply(values, x):
        return product_of(graph_of(rows, cols, (500, 500), "coo", device), reduce)(values, x)

    for width in (20, 70):
        inputs = torch.randn(40_000, device=device), torch.randn(500, width, device=device)
        assert_reproducible(build_and_multiply, *inputs)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradcheck(reduce, device):
    graph, draw = small_graph("coo", device), partial(exact, device=device)
    assert_gradcheck(product_of(graph, reduce), draw(10, 2), draw(7, 2, 1))
    assert_gradcheck(
        lambda values, x: matmul(x, graph.pattern.with_values(values), reduce=reduce),
        draw(10),
        draw(2, 5),
    )


@pytest.mark.wiring
def test_dense_times_dense(device):
    for trans_a, trans_b in product([False, True], repeat=2):
        assert_matches(
            partial(matmul, trans_a=trans_a, trans_b=trans_b),
            lambda a, b, ta=trans_a, tb=trans_b: _flipped(a, ta) @ _flipped(b, tb),
            _flipped(exact(2, 3, device=device), trans_a),
            _flipped(exact(3, 4, device=device), trans_b),
        )


@pytest.mark.wiring
def test_torch_sparse_tensors_are_accepted(device):
    dense, x = exact(4, 4, device=device).relu(), exact(4, 4, device=device)
    for tensor in (dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse()):
        assert torch.equal(matmul(tensor, x), dense @ x)
        assert torch.equal(matmul(x, tensor), x @ dense)
        with pytest.raises(ValueError, match="with_values"):
            matmul(tensor.requires_grad_(), x)


@pytest.mark.wiring
def test_bad_arguments():
    m = small_graph("csr", "cpu").pattern.with_values(exact(10))
    heads, x = m.with_values(exact(10, 2)), exact(7, 2)
    for operands, options, error, match in [
        ((m, m.T), {}, ValueError, "two sparse operands only support reduce='sum', and no `out`"),
        ((m, x[:6]), {}, ValueError, "a has 7 columns and b has 6 rows"),
        ((x, m), {}, ValueError, "a has 2 columns and b has 5 rows"),
        ((m, x), {"trans_a": True}, ValueError, "a has 5 columns and b has 7 rows"),
        ((x, x), {}, ValueError, "a has 2 columns and b has 7 rows"),
        ((m, x.double()), {}, TypeError, "b has dtype torch.float64, expected torch.float32"),
        ((m, x.long()), {}, TypeError, "b has dtype torch.int64"),
        ((m, x.tolist()), {}, TypeError, "b must be a tensor"),
        ((m, x.to("meta")), {}, ValueError, "b is on meta"),
        ((heads, exact(7, 3, 2)), {}, ValueError, "head counts differ"),
        ((heads, x), {}, ValueError, "head counts differ"),
        ((m, x), {"reduce": "prod"}, ValueError, "'prod', expected one of sum, mean, max, min"),
        ((x.T, x), {"reduce": "max"}, ValueError, "only support 'sum'"),
        ((m, x.clone().requires_grad_()), {}, RuntimeError, "requires grad"),
    ]:
        out = torch.zeros(5, 2)
        with pytest.raises(error, match=match):
            matmul(*operands, out=out, **options)
        assert not out.any()


@pytest.mark.wiring
def test_bad_arguments_without_options():
    m = small_graph("csr", "cpu").pattern.with_values(exact(10))
    x = exact(7, 2)
    with pytest.raises(ValueError, match="b is on cpu, expected meta"):
        SparseMatrix(m.to("meta").pattern, m.values) @ x
    with pytest.raises(TypeError, match=r"b has dtype torch\.int64"):
        SparseMatrix(m.pattern, m.values.long()) @ x.long()

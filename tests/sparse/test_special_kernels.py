"""The routes that only some products take: single columns, panels, and both gradients at once."""

from functools import partial

import pytest
import torch

from paddle_ops import SparseMatrix, matmul, nn, sampled_matmul
from paddle_ops.sparse.products import Spmm
from tests import reference
from tests.sequence.compare import (
    LAYOUTS,
    WIDTHS,
    assert_matches,
    assert_reproducible,
    gapped_rows,
    with_gradients,
)
from tests.sparse.graphs import FORMATS, graph_of, small_graph
from tests.sparse.test_matmul import assert_multiplies, product_of, reference_of
from tests.sparse.test_sampled import dots, operands
from tests.support import CHUNK, DTYPES, EMULATED, assert_rounded_once, exact

cpu_kernels_only = pytest.mark.skipif(EMULATED, reason="only the CPU has this route")
# The CPU has one kernel for a column of short rows, and one for long rows.
short_and_long_rows = pytest.mark.parametrize("steps", [20, 36])


def runs_cpu_kernels(device):
    return device == "cpu" and not EMULATED


def staircase(steps, form, device):
    """Row i has i entries, which ends rows at every lane of a register."""
    rows = torch.arange(steps).repeat_interleave(torch.arange(steps))
    return graph_of(rows, torch.randint(30, rows.shape), (steps + 1, 30), form, device)


def short_rows(form, device):
    """Three entries to a row, in many blocks, around one row that fills a block and one longer."""
    lengths = torch.randint(7, (12_000,))
    lengths[[100, 7000]] = torch.tensor([CHUNK, 2 * CHUNK + 5])
    rows = torch.arange(12_000).repeat_interleave(lengths)
    return graph_of(rows, torch.randint(9000, rows.shape), (12_000, 9000), form, device)


def dense_graph(form, device):
    """A third full, with empty rows and columns. Later rows are unsorted, and one is long."""
    is_stored = torch.rand(300, 210) < 1 / 3
    is_stored[[1, 128, 299]], is_stored[:, [3, 64, 209]] = False, False
    rows, cols = is_stored.nonzero(as_tuple=True)
    rows = torch.cat([rows, torch.full((CHUNK,), 200), torch.randint(130, 299, (500,))])
    cols = torch.cat([cols, torch.randint(100, 209, (CHUNK + 500,))])
    return graph_of(rows, cols, is_stored.shape, form, device)


@short_and_long_rows
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_single_columns(steps, form, dtype, device, choices):
    made = choices()
    graph, draw = staircase(steps, form, device), partial(exact, dtype=dtype, device=device)
    for layout in (torch.clone, gapped_rows):
        assert_multiplies(graph, draw(graph.nnz), draw(30, 1), layout=layout)
        assert_matches(*dots(graph), *operands(graph, 1, dtype=dtype), layout=layout)
    assert_multiplies(graph, draw(graph.nnz, 2), draw(30, 2, 1))
    assert not runs_cpu_kernels(device) or f"short_column={int(steps == 20)}" in made()


@short_and_long_rows
@pytest.mark.parametrize("form", FORMATS)
def test_a_single_column_keeps_nan_in_the_rows_that_have_it(steps, form, device):
    graph = staircase(steps, form, device)
    values, x = exact(graph.nnz, device=device), exact(30, 1, device=device)
    values[graph.rows == 9], x[4] = torch.nan, torch.inf
    assert_multiplies(graph, values, x)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dot_products_stay_in_their_rows_at_every_width(form, dtype, device):
    """A row's last group of entries runs on into later rows, and a tile's registers overlap."""
    graph = staircase(10, form, device)
    for width in WIDTHS:
        a, b = operands(graph, width, dtype=dtype)
        a[3], a[6], b[5], b[11] = torch.nan, torch.inf, torch.inf, torch.nan
        a[7], b[graph.cols[graph.rows == 7]] = 1, 1
        a[7, max(width - 4, 0)] = torch.inf
        expected = reference.sddmm(graph.rows, graph.cols, a, b)
        assert expected[graph.rows.cpu() == 7].isposinf().all()
        assert_rounded_once(sampled_matmul(a, b, graph.pattern, trans_b=True).values, expected)


@cpu_kernels_only
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_single_column_of_many_short_rows(form, dtype, device, choices):
    made = choices()
    graph, draw = short_rows(form, device), partial(exact, dtype=dtype, device=device)
    values, x = draw(graph.nnz), draw(9000, 1)
    assert_multiplies(graph, values, x)
    assert_matches(*dots(graph), *operands(graph, 1, dtype=dtype))
    assert_reproducible(product_of(graph), torch.randn_like(values), torch.randn_like(x))
    assert not runs_cpu_kernels(device) or "short_column=1" in made()


@cpu_kernels_only
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 32, 128, 256])
def test_dense_patterns(width, dtype, form, device, choices):
    made = choices("panels=1")
    graph, draw = dense_graph(form, device), partial(exact, dtype=dtype, device=device)
    values, x = draw(graph.nnz), draw(210, width)
    x[[3, 64, 209]] = torch.nan
    assert_multiplies(graph, values, x)
    flipped = graph._replace(rows=graph.cols, cols=graph.rows, pattern=graph.pattern.T)
    assert_multiplies(flipped, values, draw(300, width), layout=gapped_rows)
    assert_matches(*dots(graph), *operands(graph, width, dtype=dtype))
    assert_reproducible(product_of(graph), torch.randn_like(values), torch.randn_like(x))
    assert not runs_cpu_kernels(device) or width < 128 or "panels=1" in made()


@cpu_kernels_only
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("width", [128, 256])
def test_dense_patterns_with_epilogues(width, form, device, choices):
    made = choices("panels=1")
    graph = dense_graph(form, device)
    values, (a, b) = exact(graph.nnz, device=device), operands(graph, width)
    matrix, expected = graph.pattern.with_values(values), reference_of(graph)(values, b)
    assert_rounded_once(matmul(matrix, b, out=a.clone(), accumulate=True), expected + a.cpu())

    layer = nn.SparseLinear(matrix).requires_grad_(False)
    layer.bias.copy_(a[:, 0])
    assert_rounded_once(layer(b.T).T, expected + a[:, :1].cpu())

    out = sampled_matmul(a, b, matrix, trans_b=True, out=values.clone(), accumulate=True).values
    assert_rounded_once(out, reference.sddmm(graph.rows, graph.cols, a, b) + values.cpu())
    assert not runs_cpu_kernels(device) or "panels=1" in made()


@cpu_kernels_only
def test_dense_patterns_with_wide_operands_that_are_read_many_times(device):
    rows, cols = (torch.rand(300, 140) < 0.5).nonzero(as_tuple=True)
    graph = graph_of(rows, cols, (300, 140), "csr", device)
    assert_multiplies(graph, exact(graph.nnz, device=device), exact(140, 512, device=device))
    assert_matches(*dots(graph), *operands(graph, 512))


@cpu_kernels_only
@pytest.mark.parametrize(
    ("form", "field"), [("csr", "indices"), ("coo", "indices"), ("coo", "order")]
)
@pytest.mark.parametrize(
    ("make", "width"), [(short_rows, 1), (dense_graph, 1), (dense_graph, 32), (dense_graph, 128)]
)
@pytest.mark.parametrize("panels", [0, 1])
def test_an_index_out_of_range_is_named_wherever_it_stands(
    make, width, form, field, panels, choices
):
    choices(f"panels={panels}")
    graph = make(form, "cpu")
    values, (a, b), pattern = exact(graph.nnz), operands(graph, width), graph.pattern.pattern
    for position in (0, 7, 8, 70, graph.nnz // 2, graph.nnz - 9, graph.nnz - 1):
        for bad in (-1, pattern.minor if field == "indices" else graph.nnz):
            tampered = getattr(pattern, field).clone()
            tampered[position] = bad
            matrix = SparseMatrix(pattern._replace(**{field: tampered}), values)
            flipped = Spmm(values, a, pattern=matrix.T.pattern)
            message = rf"{field}\[{position}\] is {bad},"
            with pytest.raises(IndexError, match=message):
                matmul(matrix, b)
            with pytest.raises(IndexError, match=message):
                sampled_matmul(a, b, matrix, trans_b=True)
            with pytest.raises(IndexError, match=message):
                flipped.both_gradients(b, frozenset(["values", "dense"]))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_gradients_from_one_pass_at_every_width(dtype, form, device, choices):
    made = choices("fuse=1")
    graph, draw = small_graph(form, device), partial(exact, dtype=dtype, device=device)
    for width in (*WIDTHS, 256, 257, 530):
        assert_multiplies(graph, draw(graph.nnz), draw(7, width))
    assert not runs_cpu_kernels(device) or "fuse=1" in made()


@cpu_kernels_only
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_gradients_of_a_result_that_outgrows_the_cache(dtype, form):
    height, width = 18_000, 128
    rows, cols = torch.randint(height, (3000,)), torch.randint(500, (3000,))
    graph, draw = graph_of(rows, cols, (height, 500), form, "cpu"), partial(exact, dtype=dtype)
    assert_multiplies(graph, draw(graph.nnz), draw(500, width))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3,), (7,), (128,), (131,), (259,), (2, 70)], ids=str)
def test_both_gradients_keep_infinities_in_their_own_rows(shape, dtype, form, device, choices):
    """A column's last group of entries runs on into later columns, which must add nothing."""
    choices("fuse=1")
    cols = torch.arange(10).repeat_interleave(torch.arange(10))
    graph = graph_of(torch.arange(len(cols)), cols, (len(cols), 10), form, device)
    ones = partial(torch.ones, dtype=dtype, device=device)
    values, x, grad = ones(graph.nnz, *shape[:-1]), ones(10, *shape), ones(graph.nnz, *shape)
    values[cols == 2], values[cols == 4], x[5, ..., -1] = torch.inf, torch.nan, torch.inf
    grad[cols == 6], grad[cols == 7, ..., -2] = torch.nan, torch.inf
    *_, by_values, by_x = with_gradients(product_of(graph), [values, x], grad)
    cols = cols.to(device)
    assert_rounded_once(by_values, (grad.double() * x[cols]).sum(-1).cpu())
    terms = grad.double() * values[..., None]
    assert_rounded_once(by_x, torch.zeros_like(x).double().index_add(0, cols, terms).cpu())


@cpu_kernels_only
@pytest.mark.parametrize("width", [8, 13, 24, 32])
def test_a_row_has_the_same_bits_among_short_rows_and_among_long_ones(width):
    """The mean length of a block's rows chooses how their weights are loaded."""
    lengths = torch.arange(30, 70)
    rows = torch.arange(40).repeat_interleave(lengths)
    cols, values, x = torch.randint(50, rows.shape), torch.randn(len(rows)), torch.randn(50, width)
    adjacent, apart = (SparseMatrix.coo(rows * n, cols, values, (40 * n, 50)) for n in (1, 9))
    assert torch.equal(adjacent @ x, (apart @ x)[::9])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("columns", [(), (0,), (1,), (5,)], ids=str)
def test_products_without_gradients(columns, form, device):
    graph = small_graph(form, device)
    values, x = exact(graph.nnz, device=device), exact(7, *columns, device=device)
    expected = graph.pattern.with_values(values).to_dense().double() @ x.double()
    for layout in LAYOUTS:
        assert_rounded_once(graph.pattern.with_values(values) @ layout(x), expected)
        assert_rounded_once(graph.pattern.with_values(layout(values)) @ x, expected)

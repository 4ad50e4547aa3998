"""The methods that make one matrix from others, and scatter, against dense arithmetic."""

import pytest
import torch

from paddle_ops import SparseMatrix, matmul, scatter, sequence_pool
from tests.sequence.compare import assert_matches
from tests.sparse.graphs import FORMATS, hub_graph, small_graph
from tests.support import assert_near, exact, offsets_of

each_form = pytest.mark.parametrize("form", FORMATS)
each_heads = pytest.mark.parametrize("heads", [(), (2,)], ids=str)


def entries(m):
    return list(zip(*(x.tolist() for x in m.coordinates())))


def dense_of(graph, values):
    cells = values.new_zeros(*graph.pattern.shape, *values.shape[1:])
    return cells.index_put((graph.rows, graph.cols), values, accumulate=True)


def assert_acts_like(method, dense_method, graph, heads):
    """In the result and in the gradient of the values."""
    assert_matches(
        lambda values: method(graph.pattern.with_values(values)).to_dense(),
        lambda values: dense_method(dense_of(graph, values)),
        exact(graph.nnz, *heads, device=graph.pattern.device),
    )


def test_from_edge_index_lists_each_targets_sources(device):
    edges, values = torch.tensor([[3, 0, 3], [1, 0, 0]], device=device), exact(3, device=device)
    m = SparseMatrix.from_edge_index(edges, values, num_nodes=(4, 2))
    assert m.shape == (2, 4) and m.values is values and entries(m) == [(1, 3), (0, 0), (0, 3)]
    assert SparseMatrix.from_edge_index(edges[:, :0], num_nodes=5).shape == (5, 5)
    with pytest.raises(IndexError, match=r"edge_index\[0\]\[0\] is 3"):
        SparseMatrix.from_edge_index(edges, num_nodes=3)


@each_form
def test_block_diag_counts_missing_values_as_ones(form, device):
    m = small_graph(form, device).pattern
    blocks = [
        m.with_values(exact(10, device=device)),
        m.index_select(0, m.coordinates()[0][:0]),
        m.T,
    ]
    joined = SparseMatrix.block_diag(iter(blocks))
    assert torch.equal(joined.to_dense(), torch.block_diag(*(x.to_dense() for x in blocks)))
    assert torch.equal(joined.values[:10], blocks[0].values)
    assert SparseMatrix.block_diag([m, m]).values is None


@each_form
@each_heads
def test_sums_and_multiples(form, heads, device):
    graph = hub_graph(form, device)
    for dim in (0, 1, -1, -2):
        assert_acts_like(lambda m, d=dim: m.sum(d), lambda x, d=dim: x.sum(d % 2), graph, heads)
    half = torch.tensor(0.5, device=device)
    assert_acts_like(lambda m: 2 * m + m * half, lambda x: 2.5 * x, graph, heads)
    assert_acts_like(lambda m: m + m.to_dense(), lambda x: 2 * x, graph, heads)
    total = graph.pattern + graph.pattern
    assert entries(total) == sorted(set(entries(graph.pattern)))
    assert total.values.sum() == 2 * graph.nnz


@each_form
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_coalesce(form, reduce, device):
    graph = hub_graph(form, device)
    cells, places = (graph.rows * 11 + graph.cols).unique(return_inverse=True)
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    values = torch.randperm(graph.nnz, device=device).double().requires_grad_()
    merged = graph.pattern.with_values(values).coalesce(reduce)
    expected = values.new_full(cells.shape, -1).scatter_reduce(
        0, places.to(device), values, how, include_self=False
    )
    assert entries(merged) == [divmod(cell, 11) for cell in cells.tolist()]
    assert_near(merged.values, expected)
    assert_near(*(torch.autograd.grad(x.sum(), values)[0] for x in (merged.values, expected)))
    unweighted = graph.pattern.coalesce(reduce).values
    if reduce == "sum":
        assert unweighted.tolist() == places.bincount().tolist()
    else:
        assert unweighted is None


@each_form
@each_heads
def test_self_loops_are_added_only_where_there_is_none(form, heads, device):
    graph = small_graph(form, device)  # Of the diagonal, it has (1, 1) and (2, 2).
    added = torch.eye(5, 7) * torch.tensor([3.0, 0, 0, 3, 3])[:, None]
    added = added.view(5, 7, *[1] * len(heads))
    assert_acts_like(lambda m: m.with_self_loops(3), lambda x: x + added, graph, heads)
    looped = graph.pattern.with_self_loops()
    assert looped.values is None
    assert entries(looped) == [*entries(graph.pattern), (0, 0), (3, 3), (4, 4)]


@each_form
@each_heads
@pytest.mark.parametrize("kind", ["symmetric", "rows", "columns"])
def test_normalized(form, heads, kind, device):
    graph = small_graph(form, device, (7, 7))  # Columns 0, 4 and 5 name empty rows.
    values = (torch.rand(10, *heads, dtype=torch.float64) + 0.5).requires_grad_()
    sums = dense_of(graph, values).sum(0 if kind == "columns" else 1)
    scale = (sums + (sums == 0)).reciprocal() * (sums != 0)
    expected = values * scale[graph.cols if kind == "columns" else graph.rows]
    if kind == "symmetric":
        scale = (sums + (sums == 0)).rsqrt() * (sums != 0)
        expected = values * scale[graph.rows] * scale[graph.cols]
    found = graph.pattern.with_values(values.to(device)).normalized(kind).values
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(x.sin().sum(), values)[0] for x in (found, expected)))


@each_form
@each_heads
def test_masked_and_index_select(form, heads, device):
    graph = small_graph(form, device)
    keep, index = (graph.cols != 4).to(device), torch.tensor([3, 0, 3, 1], device=device)
    without = torch.tensor([4])
    assert_acts_like(lambda m: m.masked(keep), lambda x: x.index_fill(1, without, 0), graph, heads)
    assert entries(graph.pattern.masked(keep)) == [e for e in entries(graph.pattern) if e[1] != 4]
    for dim in (0, 1):
        assert_acts_like(
            lambda m, d=dim: m.index_select(d, index),
            lambda x, d=dim: x.index_select(d, index.cpu()),
            graph,
            heads,
        )


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_values_without_heads_serve_every_head(reduce, device):
    m, x = small_graph("coo", device).pattern, exact(7, 3, 2, device=device)
    m = m.with_values(exact(10, device=device))
    spread = m.with_values(m.values[:, None].expand(-1, 3))
    assert torch.equal(matmul(m, x, reduce=reduce), matmul(spread, x, reduce=reduce))
    x, out = x.transpose(0, 2), x.new_ones(2, 3, 5)
    matmul(x, m.T, reduce=reduce, out=out, accumulate=True)
    assert torch.equal(out - 1, matmul(x, spread.T, reduce=reduce))


@pytest.mark.parametrize("reduce", ["sum", "mean", "sqrt", "max", "min", "first", "last"])
@pytest.mark.parametrize("trailing", [(), (2, 1, 3)], ids=str)
def test_scatter_pools_rows_in_their_order(reduce, trailing, device):
    index = torch.tensor([4, 1, 4, 4, 1, 2], device=device)
    src = exact(6, *trailing, device=device).requires_grad_()
    rows, offsets = src[index.argsort(stable=True)], offsets_of([0, 2, 1, 0, 3], device)
    expected = sequence_pool(rows.view(6, -1), offsets, reduce=reduce).view(5, *trailing)
    found, grad = scatter(src, index, reduce=reduce), torch.randn_like(expected)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(x, src, grad)[0] for x in (found, expected)))
    assert scatter(src[:0], index[:0], reduce=reduce).shape == (0, *trailing)


def test_scatter_gives_statistics(device):
    index = torch.tensor([2, 0, 2, 2, 0, 3], device=device)
    src = torch.randn(6, 2, 3, dtype=torch.float64).to(device).requires_grad_()
    for reduce, options in [
        ("var", {"correction": 0}),
        ("std", {"correction": 1}),
        ("logsumexp", {}),
    ]:
        found = scatter(src, index, reduce=reduce, **options)
        expected = torch.stack([getattr(src[index == i], reduce)(0, **options) for i in (0, 2)])
        assert_near(found[::2], expected)
        assert_near(*(torch.autograd.grad(x.sin().sum(), src)[0] for x in (found[::2], expected)))
        assert not found[1].any() and found.isfinite().all()


@pytest.mark.wiring
def test_bad_arguments():
    m, ids = small_graph("csr", "cpu").pattern, torch.tensor([0, 2])
    weighted, wide = m.with_values(exact(10)), SparseMatrix.csr([0, 0], [], None, (1, 2**31 - 1))
    long_row = SparseMatrix.csr([0, 2**16], torch.arange(2**16), None, (1, 2**16))
    for call, error, match in [
        (lambda: m + m.T, ValueError, r"shape \(7, 5\), expected \(5, 7\)"),
        (lambda: weighted + weighted.to(torch.float64), TypeError, "dtypes differ"),
        (lambda: m @ m, ValueError, "a has 7 columns and b has 5 rows"),
        (lambda: matmul(m, m.T, reduce="max"), ValueError, "only support reduce='sum'"),
        (lambda: weighted @ weighted.T.to(torch.float64), TypeError, "b.values has dtype"),
        (lambda: m + 1, TypeError, "unsupported operand"),
        (lambda: m * exact(10), ValueError, "expected a scalar"),
        (lambda: m.sum(2), ValueError, "dim is 2"),
        (lambda: m.coalesce("prod"), ValueError, "reduce is 'prod'"),
        (lambda: m.normalized(), ValueError, "needs a square"),
        (lambda: m.masked(torch.ones(10, dtype=torch.int64)), TypeError, "expected torch.bool"),
        (lambda: m.masked(ids > 0), ValueError, r"keep has shape \[2\]"),
        (lambda: m.index_select(0, [5]), IndexError, r"index\[0\] is 5"),
        (lambda: long_row.index_select(0, ids[:1].expand(2**15)), ValueError, "limit"),
        (lambda: SparseMatrix.block_diag([]), ValueError, "at least one"),
        (lambda: SparseMatrix.block_diag([wide, m]), ValueError, "limit"),
        (lambda: SparseMatrix.from_edge_index([[0], [0], [0]], num_nodes=1), ValueError, "shape"),
        (lambda: scatter(exact(3), ids), ValueError, "one row for each of the 2"),
        (lambda: scatter(exact(2), -ids), IndexError, r"index\[1\] is -2"),
        (lambda: scatter(exact(2), ids << 40), ValueError, "limit"),
        (lambda: scatter(exact(2), ids, correction=1), ValueError, "only 'var' and 'std'"),
        (lambda: scatter(exact(2), ids, reduce="prod"), ValueError, "reduce is 'prod'"),
    ]:
        with pytest.raises(error, match=match):
            call()

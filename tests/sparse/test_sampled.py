from functools import partial
from itertools import product

import pytest
import torch

from paddle_ops import SparseMatrix, matmul, sampled_add, sampled_matmul, sparse_softmax
from tests import reference
from tests.sequence.compare import (
    BROADCASTS,
    LAYOUTS,
    WIDTHS,
    assert_gradcheck,
    assert_matches,
    assert_reproducible,
    assert_softmax,
    largest_allocation,
    with_gradients,
)
from tests.sparse.graphs import FORMATS, graph_of, hub_graph, small_graph
from tests.support import DTYPES, EMULATED, assert_near, exact, thinned


def dots(graph):
    return (
        lambda a, b: sampled_matmul(a, b, graph.pattern, trans_b=True).values,
        partial(reference.sddmm, graph.rows, graph.cols),
    )


def sums(graph):
    return (
        lambda u, v: sampled_add(u, v, graph.pattern).values,
        partial(reference.sampled_add, graph.rows, graph.cols),
    )


def softmax(graph, dim=-1):
    groups = graph.rows if dim % 2 else graph.cols
    return (
        lambda x: sparse_softmax(graph.pattern.with_values(x), dim).values,
        lambda x: reference.sparse_softmax(groups, x, max(graph.pattern.shape)),
    )


def operands(graph, *shape, dtype=torch.float32):
    pattern = graph.pattern
    return [exact(size, *shape, dtype=dtype, device=pattern.device) for size in pattern.shape]


def attention(graph):
    def attend(u, v, x):
        return matmul(sparse_softmax(sampled_add(u, v, graph.pattern)), x)

    return attend


@pytest.mark.parametrize("form", FORMATS)
def test_every_transpose(form, device):
    graph = small_graph(form, device)
    for trans_a, trans_b, shape in product([False, True], [False, True], [(3,), (2, 3)]):

        def stored_transposed(a, b, trans_a=trans_a, trans_b=trans_b):
            a = a.transpose(0, -1).contiguous() if trans_a else a
            b = b if trans_b else b.transpose(0, -1).contiguous()
            return sampled_matmul(a, b, graph.pattern, trans_a=trans_a, trans_b=trans_b).values

        assert_matches(stored_transposed, dots(graph)[1], *operands(graph, *shape))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_widths(dtype, device):
    graph = small_graph("csr", device)
    for width in WIDTHS:
        assert_matches(*dots(graph), *operands(graph, width, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_long_rows_and_columns(form, dtype, device):
    graph = hub_graph(form, device)
    for shape in thinned([(5,), (3, 5), (2, 8), (16,)], 2):
        assert_matches(*dots(graph), *operands(graph, *shape, dtype=dtype))
    for heads in [(), (3,), (8,)]:
        assert_matches(*sums(graph), *operands(graph, *heads, dtype=dtype))
    for heads, dim in thinned(product([(), (3,), (8,)], [-1, 0]), 5):
        groups = graph.rows if dim % 2 else graph.cols
        assert_softmax(
            *softmax(graph, dim),
            lambda y, groups=groups: reference.rows_to_dense(groups, y, 11)[groups],
            3 * torch.randn(graph.nnz, *heads, dtype=dtype, device=device),
        )


def test_any_strides_and_alignment(device):
    graph = small_graph("coo", device)
    for layout, heads in product(LAYOUTS + BROADCASTS, [(), (4,)]):
        assert_matches(*dots(graph), *operands(graph, *heads, 8), layout=layout)
        assert_matches(*sums(graph), *operands(graph, *heads), layout=layout)
        scores = exact(10, *heads, device=device)
        assert_matches(*softmax(graph), scores, compare=assert_near, layout=layout)


def test_empty_shapes(device):
    none = torch.zeros(0, dtype=torch.int64)
    cases = [(graph_of(none, none, shape, "csr", device), 3) for shape in [(0, 0), (0, 2), (2, 3)]]
    for graph, width in [*cases, (small_graph("coo", device), 0)]:
        assert_matches(*dots(graph), *operands(graph, width))
        assert_matches(*sums(graph), *operands(graph, width))
        assert_matches(*softmax(graph), exact(graph.nnz, width, device=device))


@pytest.mark.parametrize("operator", [dots, sums])
def test_unreferenced_rows_and_the_patterns_values_are_ignored(operator, device):
    graph = small_graph("csr", device)
    poisoned = graph.pattern.with_values(torch.full((10,), torch.nan, device=device))
    a, b = operands(graph, 19)
    a[0], a[4], b[3], b[6] = torch.nan, torch.inf, torch.nan, torch.inf
    assert_matches(*operator(graph._replace(pattern=poisoned)), a, b)


def test_an_infinity_where_registers_overlap_stays_infinite(device):
    a = torch.ones(19, 19, device=device).fill_diagonal_(torch.inf)
    pattern = SparseMatrix.from_dense(torch.ones(19, 1, device=device))
    values = sampled_matmul(a, torch.ones(19, 1, device=device), pattern).values
    assert values.tolist() == [torch.inf] * 19


def test_second_derivatives_of_a_single_product(device):
    a, b = (torch.full((1, 1), x, device=device, requires_grad=True) for x in (2.0, 3.0))
    pattern = SparseMatrix.from_dense(torch.ones(1, 1, device=device))
    loss = sampled_matmul(a, b, pattern).values.square().sum()
    (by_a,) = torch.autograd.grad(loss, a, create_graph=True)
    assert [g.item() for g in torch.autograd.grad(by_a, (a, b))] == [18, 24]


@pytest.mark.parametrize("dim", [-2, -1, 0, 1])
def test_softmax_of_extreme_scores(dim, device):
    scores = torch.tensor([1e4, 1e4, -torch.inf, -torch.inf, -torch.inf, -1e4], device=device)
    m = SparseMatrix.csr([0, 2, 4, 6], [1, 1, 0, 1, 0, 1], None, (3, 2)).to(device)
    m = m if dim % 2 else m.T
    out, grad = with_gradients(
        lambda x: sparse_softmax(m.with_values(x), dim).values, [scores], torch.ones_like
    )
    assert out.tolist() == [0.5, 0.5, 0, 0, 0, 1]
    assert not grad.any()
    assert sparse_softmax(m, dim).values.tolist() == [0.5] * 6


def test_gradcheck(device):
    graph = small_graph("coo", device)
    assert_gradcheck(dots(graph)[0], *operands(graph, 2, 1))
    assert_gradcheck(sums(graph)[0], *operands(graph))
    for dim in (0, 1):
        assert_gradcheck(softmax(graph, dim)[0], exact(10, 2, device=device))


def test_three_calls_give_masked_attention(device):
    mask = (torch.rand(6, 6) < 0.4) | torch.eye(6, dtype=torch.bool)
    graph = graph_of(*mask.nonzero().T, (6, 6), "csc", device)

    def dense(u, v, x):
        scores = (u[:, None] + v).masked_fill(~mask[..., None], -torch.inf)
        return torch.einsum("ijh,jhn->ihn", scores.softmax(1), x)

    inputs = *operands(graph, 2), exact(6, 2, 4, device=device)
    assert_matches(attention(graph), dense, *inputs, compare=assert_near)


@pytest.mark.skipif(EMULATED, reason="the emulator runs one thread at a time")
def test_attention_does_not_depend_on_the_thread_count(device):
    graph = graph_of(*(torch.rand(2, 20_000) ** 4 * 500).long(), (500, 500), "coo", device)
    inputs = [torch.randn(500, *shape, device=device) for shape in [(4,), (4,), (4, 8)]]
    assert_reproducible(attention(graph), *inputs)


@pytest.mark.wiring
def test_attention_holds_no_features_per_entry():
    graph = graph_of(*torch.randint(50, (2, 5000)), (50, 50), "coo", "cpu")
    inputs = *operands(graph, 4), exact(50, 4, 16)
    largest = largest_allocation(lambda: with_gradients(attention(graph), inputs, torch.ones_like))
    assert largest == exact(graph.nnz, 4).nbytes


@pytest.mark.wiring
def test_a_torch_tensor_serves_as_the_pattern():
    eye, x = torch.eye(3).to_sparse_csr(), exact(3, 3)
    assert torch.equal(sampled_matmul(x, x, eye).values, (x @ x).diagonal())
    assert torch.equal(sampled_add(x[0], x[1], eye).values, x[0] + x[1])
    assert sparse_softmax(eye).values.tolist() == [1, 1, 1]


@pytest.mark.wiring
def test_bad_arguments():
    m, a, b = small_graph("csr", "cpu").pattern, exact(5, 2), exact(7, 2)
    for f, arguments, error, match in [
        (sampled_matmul, (a, b, m), ValueError, "a has 2 columns and b has 7 rows"),
        (sampled_matmul, (a, b.T, m.T), ValueError, r"pattern has shape \(7, 5\), .* \(5, 7\)"),
        (sampled_matmul, (a, b.T.double(), m), TypeError, "b has dtype torch.float64"),
        (sampled_matmul, (exact(5, 2, 3), exact(3, 4, 7), m), ValueError, "head counts differ"),
        (sampled_matmul, (a, b.T, m.to_dense()), TypeError, "pattern must be a SparseMatrix"),
        (sampled_add, (a, exact(7, 3), m), ValueError, "head counts differ"),
        (sampled_add, (b, b, m), ValueError, r"u has shape \[7, 2\], expected \[5, 2\]"),
        (sampled_add, (a, a, m), ValueError, r"v has shape \[5, 2\], expected \[7, 2\]"),
        (sampled_add, (a, b.double(), m), TypeError, "v has dtype torch.float64"),
        (sparse_softmax, (m, 2), ValueError, "dim is 2"),
        (sparse_softmax, (a,), TypeError, "m must be a SparseMatrix"),
    ]:
        with pytest.raises(error, match=match):
            f(*arguments)


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float32])
def test_autocast_adds_in_a_dtype_that_holds_both_operands(other):
    u, v = torch.tensor([1], dtype=torch.float16), torch.tensor([2**20], dtype=other)
    pattern = SparseMatrix.from_dense(torch.ones(1, 1))
    with torch.autocast("cpu"):
        assert sampled_add(u, v, pattern).values.tolist() == [2**20 + 1]
        assert sampled_add(v, u, pattern).values.tolist() == [2**20 + 1]

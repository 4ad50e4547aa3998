"""Assigning and accumulating forms of the products."""

from functools import partial
from itertools import product

import pytest
import torch

from paddle_ops import matmul, sampled_matmul
from tests import reference
from tests.sequence.compare import assert_honours_out
from tests.sparse.graphs import FORMATS, graph_of, hub_graph, small_graph
from tests.support import DTYPES, assert_near, assert_rounded_once, exact, thinned


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [5, 8])
def test_long_rows(dtype, width, device):
    rows, cols, pattern = hub_graph("csr", device)
    draw = partial(exact, dtype=dtype, device=device)
    values, a, b = draw(len(rows)), draw(9, width), draw(11, width)
    expected = reference.spmm(rows, cols, values, 9, b)
    assert_honours_out(partial(matmul, pattern.with_values(values), b), expected, dtype, device)
    assert_honours_out(
        lambda **options: sampled_matmul(a, b, pattern, trans_b=True, **options).values,
        reference.sddmm(rows, cols, a, b),
        dtype,
        device,
    )


def _stored(x, transposed):
    return x.transpose(0, -1).contiguous() if transposed else x


@pytest.mark.parametrize("form", FORMATS)
def test_every_product_with_every_transpose(form, device):
    pattern, draw = small_graph(form, device).pattern, partial(exact, device=device)
    m = pattern.with_values(draw(10))
    for trans_a, trans_b in thinned(product([False, True], repeat=2), 3):
        flags = {"trans_a": trans_a, "trans_b": trans_b}
        a, b = _stored(draw(5, 7), trans_a), _stored(draw(7, 7), trans_b)
        wide_a, wide_b = _stored(a, trans_a).cpu().double(), _stored(b, trans_b).cpu().double()
        wide_m, (rows, cols, _) = m.to_dense().cpu().double(), small_graph(form, "cpu")

        def sampled(a=a, b=b, flags=flags, **options):
            return sampled_matmul(a, b, pattern, **flags, **options).values

        for f, expected in [
            (partial(matmul, a, b, **flags), wide_a @ wide_b),
            (partial(matmul, m.T if trans_a else m, b, **flags), wide_m @ wide_b),
            (partial(matmul, a, m if trans_b else m.T, **flags), wide_a @ wide_m.T),
            (sampled, (wide_a @ wide_b)[rows, cols]),
        ]:
            assert_honours_out(f, expected, torch.float32, device)


def test_vectors_heads_and_extremes(device):
    (rows, cols, pattern), draw = small_graph("coo", device), partial(exact, device=device)
    values, a, b, vector = draw(10, 2), draw(5, 2, 3), draw(7, 2, 3), draw(7)
    m = pattern.with_values(values)
    for f, expected in [
        (partial(matmul, m, b), reference.spmm(rows, cols, values, 5, b)),
        (partial(matmul, m, b, reduce="max"), reference.spmm(rows, cols, values, 5, b, "max")),
        (partial(matmul, pattern, vector), reference.spmm(rows, cols, None, 5, vector)),
        (partial(matmul, vector, pattern.T), reference.spmm(rows, cols, None, 5, vector)),
        (
            lambda **options: sampled_matmul(a, b, pattern, trans_b=True, **options).values,
            reference.sddmm(rows, cols, a, b),
        ),
    ]:
        assert_honours_out(f, expected, torch.float32, device)
    out = matmul(m, b, reduce="mean", out=a.clone(), accumulate=True)
    assert_near(out, a.cpu() + reference.spmm(rows, cols, values, 5, b, "mean"))


def test_accumulating_in_half_precision_rounds_once(device):
    def half(x):
        return torch.tensor(x, dtype=torch.bfloat16, device=device)

    # 17 * 17 = 289 needs nine bits, and bfloat16 has eight.
    dense, vector = half([[17.0]]), half([17.0])
    for a, reduce in [(dense, "sum"), *product([dense.to_sparse()], ["sum", "mean", "max", "min"])]:
        for b in (vector, dense):
            out = torch.full_like(b, -288)
            assert matmul(a, b, reduce=reduce, out=out, accumulate=True).item() == 1


@pytest.mark.parametrize("accumulate", [False, True])
def test_out_may_be_an_operand(accumulate, device):
    pattern = graph_of(*torch.randint(4, (2, 16)), (4, 4), "coo", device).pattern
    m, other = pattern.with_values(exact(16, device=device)), exact(4, 4, device=device)
    for f in [
        lambda x, **options: matmul(m, x, **options),
        lambda x, **options: matmul(x, m, **options),
        lambda x, **options: matmul(m, x, reduce="max", **options),
        lambda x, **options: matmul(pattern.with_values(x.view(16)), other, **options),
        lambda x, **options: matmul(x, x, **options),
    ]:
        x = exact(4, 4, device=device)
        expected = f(x) + x * accumulate
        assert_rounded_once(f(x, out=x, accumulate=accumulate), expected)
    x = exact(4, 4, device=device)
    expected = sampled_matmul(x, x, pattern).values + x.view(16) * accumulate
    sampled_matmul(x, x, pattern, out=x.view(16), accumulate=accumulate)
    assert_rounded_once(x.view(16), expected)


@pytest.mark.wiring
def test_out_may_be_a_negated_view():
    m, x = small_graph("csr", "cpu").pattern, exact(7, 2)
    assert torch.equal(matmul(m, x, out=torch._neg_view(torch.empty(5, 2))), m @ x)


@pytest.mark.wiring
def test_overwriting_a_saved_tensor_is_noticed():
    saved = torch.ones(5, 2)
    loss = (saved * torch.ones(5, 2, requires_grad=True)).sum()
    matmul(small_graph("csr", "cpu").pattern, torch.ones(7, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

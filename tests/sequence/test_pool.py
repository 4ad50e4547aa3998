from functools import partial

import pytest
import torch

from paddle_ops import sequence_expand, sequence_log_softmax, sequence_pool
from tests import reference
from tests.sequence.compare import (
    WIDTHS,
    assert_golden_case,
    assert_gradcheck,
    assert_matches,
    with_gradients,
)
from tests.sequence.operators import pooling
from tests.support import (
    CHUNK,
    DTYPES,
    assert_near,
    exact,
    golden_cases,
    offsets_of,
    raises_in_kernel,
)


@pytest.mark.parametrize("case", golden_cases("sequence_pool"))
def test_golden_pool(case, device):
    reduce = case["pool_type"].replace("average", "mean")
    pool = partial(
        sequence_pool, offsets=case["offsets"], reduce=reduce, pad_value=case["pad_value"]
    )
    assert_golden_case(pool, case, ["x"], device, rounded=True)


@pytest.mark.parametrize("case", golden_cases("sequence_expand_as"))
def test_golden_expand(case, device):
    assert_golden_case(partial(sequence_expand, offsets=case["offsets"]), case, ["x"], device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_widths(reduce, dtype, device):
    case, offsets = pooling(reduce), offsets_of([7, 0, 2], device)
    for width in WIDTHS:
        x = exact(9, width, dtype=dtype, device=device)
        assert_matches(*case.on(offsets), x, compare=case.compare)


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_nan_wins_and_the_first_of_a_tie_gets_the_gradient(reduce, sign, device):
    second, third = CHUNK + 90, 2 * CHUNK + 70  # Rows in those chunks.
    x = torch.zeros(third + 100, 5, device=device)
    x[[second, third], 0] = 1
    x[0, 1], x[[second, second + 1], 1], x[-1, 1] = 5, torch.nan, torch.inf
    x[:, 2] = -torch.inf
    x[[3, second], 3] = torch.inf
    x[0, 4], x[second, 4] = torch.nan, 7
    pool = partial(sequence_pool, offsets=offsets_of([len(x)], device), reduce=reduce)
    out, grad = with_gradients(pool, [sign * x], torch.ones_like)
    expected = sign * torch.tensor([[1, torch.nan, -torch.inf, torch.inf, torch.nan]])
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True)
    assert grad.T.nonzero().tolist() == [[0, second], [1, second], [2, 0], [3, 3], [4, 0]]


@pytest.mark.parametrize("reduce", ["max", "first", "last"])
def test_an_infinite_gradient_reaches_only_the_chosen_row(reduce, device):
    x = torch.tensor([[[1.0], [3.0], [2.0]]], device=device)
    infinite = partial(torch.full_like, fill_value=torch.inf)
    _, grad = with_gradients(partial(sequence_pool, reduce=reduce), [x], infinite)
    assert sorted(grad.flatten().tolist()) == [0, 0, torch.inf]


def test_a_half_precision_mean_survives_a_sum_that_would_overflow(device):
    x = torch.full((1, 1000, 3), 1000.0, dtype=torch.float16, device=device)
    assert sequence_pool(x, reduce="mean").tolist() == [[1000] * 3]


@pytest.mark.parametrize("correction", [0, 1])
@pytest.mark.parametrize("reduce", ["var", "std"])
def test_variance_is_torchs_and_survives_a_large_mean(reduce, correction, device):
    def each(x):
        return torch.stack(
            [getattr(s, reduce)(0, correction=correction) for s in x.split([8, 2, 4])]
        )

    x = exact(14, 3, device=device) + 4096
    x[10:, 0] = 7
    pool = partial(sequence_pool, reduce=reduce, correction=correction, pad_value=-1)
    assert_matches(partial(pool, offsets=offsets_of([8, 2, 4])), each, x, compare=assert_near)
    assert pool(x[:1, 0], offsets_of([0, 1])).tolist() == [-1, -correction]


def test_logarithms_of_huge_and_infinite_scores(device):
    inf, offsets = torch.inf, offsets_of([2, 2, 0, 2], device)
    x = torch.tensor([1e4, -1e4, -inf, -inf, 1, -inf], device=device)
    pool = partial(sequence_pool, offsets=offsets, reduce="logsumexp")
    out, grad = with_gradients(pool, [x], torch.ones_like)
    assert out.tolist() == [1e4, -inf, 0, 1] and grad.tolist() == [1, 0, 0, 0, 1, 0]
    assert pool(-x).tolist() == [1e4, inf, 0, inf]
    assert sequence_log_softmax(x, offsets).tolist() == [0, -2e4, -inf, -inf, 0, -inf]


def test_expand_with_a_total(device):
    offsets, x = offsets_of([0, 3, 0, 1], device), exact(4, 3, device=device)
    expand = partial(sequence_expand, offsets=offsets, total=4)
    assert_matches(expand, partial(reference.sequence_expand, offsets=offsets), x)
    assert_gradcheck(expand, x)


def test_expand_with_the_wrong_total():
    with raises_in_kernel(ValueError, r"offsets\[2\] is 3"):
        sequence_expand(exact(2, 3), torch.tensor([0, 1, 3]), total=4)


@pytest.mark.parametrize(
    ("offsets", "match"), [([1, 2, 3], r"\[0\] is 1"), ([0, 3, 2], r"\[1\] is 3")]
)
def test_expand_without_a_total_raises_at_once_on_any_device(offsets, match, device):
    with pytest.raises(ValueError, match=f"offsets{match}"):
        sequence_expand(exact(2, 3, device=device), torch.tensor(offsets, device=device))


@pytest.mark.wiring
def test_bad_arguments():
    x, offsets = exact(3, 2), offsets_of([1, 2])
    with pytest.raises(ValueError, match="reduce is 'average', expected one of sum, mean"):
        sequence_pool(x, offsets, reduce="average")
    with pytest.raises(ValueError, match="correction is 1, but only 'var' and 'std'"):
        sequence_pool(x, offsets, correction=1)
    with pytest.raises(TypeError, match="pad_value must be a number"):
        sequence_pool(x, offsets, pad_value=torch.zeros(()))
    with pytest.raises(ValueError, match=r"x has shape \[3, 2\], expected \[2, 2\]"):
        sequence_expand(x, offsets)
    with pytest.raises(ValueError, match="total is -1"):
        sequence_expand(x[:2], offsets, total=-1)


@pytest.mark.parametrize("length", [3, 1000])
def test_the_spread_of_large_numbers_is_not_their_rounding_error(length, device):
    constant = torch.full((length,), 1e4 + 0.1)
    x = torch.stack([constant, constant + torch.arange(length) % 2 / 512], 1).to(device)
    x.requires_grad_()
    spread = sequence_pool(x, offsets_of([length], device), reduce="std")[0]
    torch.testing.assert_close(spread, x.double().std(0, correction=0).float(), atol=0, rtol=1e-4)
    assert not torch.autograd.grad(spread[0], x)[0].any()


@pytest.mark.parametrize("reduce", ["sum", "var", "logsumexp"])
def test_a_pad_value_beyond_the_range_becomes_infinite(reduce, device):
    x, offsets = torch.ones(1, device=device), offsets_of([0, 1], device)
    assert sequence_pool(x, offsets, reduce=reduce, pad_value=-1e300)[0] == -torch.inf


def test_picking_from_a_batch_with_a_leading_1_names_the_cause():
    with pytest.raises(ValueError, match=r"expected 5 rows in dimension 0, .* pass x\[0\]"):
        sequence_pool(exact(1, 5, 2), offsets_of([2, 3]), reduce="last")
    assert sequence_pool(exact(1, 5, 2), offsets_of([1]), reduce="last").shape == (1, 5, 2)

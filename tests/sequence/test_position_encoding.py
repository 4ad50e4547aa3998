import math
from functools import partial

import pytest
import torch

from paddle_ops import add_position_encoding
from tests import reference
from tests.sequence.compare import WIDTHS, assert_golden_case, assert_matches, every_other
from tests.support import (
    DTYPES,
    EMULATED,
    assert_near,
    exact,
    golden_cases,
    offsets_of,
    raises_in_kernel,
)


@pytest.mark.parametrize("case", golden_cases("add_position_encoding"))
def test_golden(case, device):
    options = {key: case.get(key) for key in ("offsets", "alpha", "beta")}
    assert_golden_case(partial(add_position_encoding, **options), case, ["x"], device, rounded=True)


def _assert_encodes(x, offsets, **options):
    assert_matches(
        partial(add_position_encoding, offsets=offsets.to(x.device), **options),
        partial(reference.position_encoding, offsets=offsets, **options),
        x,
        compare=assert_near,
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_widths(interleaved, device):
    for width in (width for width in WIDTHS if width % 2 == 0):
        x = exact(7, width, device=device)
        _assert_encodes(x, offsets_of([4, 0, 3]), start=254, interleaved=interleaved)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_too_wide_for_a_table(dtype, interleaved, device):
    start = torch.tensor([0, 9, 3000 if dtype is torch.float64 else 123_456_789], device=device)
    for width in (2050, 2056):
        x = exact(4, width, dtype=dtype, device=device)
        _assert_encodes(x, offsets_of([2, 0, 2]), start=start, interleaved=interleaved)


def test_options(device):
    starts = torch.tensor([5, 9, 70_000], device=device)
    for options in [
        {"alpha": 0.0},
        {"beta": 0.0},
        {"base": 100.0},
        {"base": 100.0, "interleaved": True},
        {"start": starts},
        {"start": starts.int()},
        {"start": starts.cpu()},
        {"start": every_other(starts)},
        {"start": starts[1]},
    ]:
        _assert_encodes(exact(7, 6, device=device), offsets_of([4, 0, 3]), **options)


def test_interleaved_is_the_transformer_papers_layout(device):
    x = torch.zeros(1, 4, 4, dtype=torch.float64, device=device)
    expected = [math.sin(3), math.cos(3), math.sin(3 / 100), math.cos(3 / 100)]
    actual = add_position_encoding(x, interleaved=True)[0, 3]
    assert_near(actual, torch.tensor(expected, dtype=torch.float64))


def test_decoding_step_by_step_equals_encoding_at_once(device):
    x = torch.randn(2, 5, 8, device=device)
    steps = [add_position_encoding(x[:, t : t + 1], start=253 + t) for t in range(5)]
    assert torch.equal(torch.cat(steps, 1), add_position_encoding(x, start=253))


@pytest.mark.parametrize("start", [0, 65_400, 131_149, 2**24 - 100, 123_456_789])
def test_float32_is_within_3e_7_at_any_position(start, device):
    x, offsets = torch.zeros(300, 64, device=device), offsets_of([300])
    actual = add_position_encoding(x, offsets, start=start).cpu()
    assert (actual - reference.position_encoding(x, offsets, start=start)).abs().max() <= 3e-7


@pytest.mark.parametrize(("dtype", "position"), [(torch.float32, 131_149), (torch.bfloat16, 257)])
def test_positions_that_the_dtype_cannot_count(dtype, position, device):
    start = position - 257 if EMULATED else 0
    x = torch.zeros(1, position + 1 - start, 16, dtype=dtype, device=device)
    actual = add_position_encoding(x, start=start)[0, -1:].cpu()
    wide = reference.position_encoding(x[0, :1], offsets_of([1]), start=position)
    assert ((wide - 3e-7).to(dtype) <= actual).all() and (actual <= (wide + 3e-7).to(dtype)).all()


def test_a_negative_start_is_named():
    with raises_in_kernel(IndexError, r"start\[1\] is -1"):
        add_position_encoding(torch.zeros(2, 1, 2), start=torch.tensor([0, -1]))


@pytest.mark.wiring
def test_bad_arguments():
    with pytest.raises(ValueError, match="width 3, expected an even"):
        add_position_encoding(torch.zeros(2, 1, 3))
    for options, error, match in [
        ({"alpha": -1}, ValueError, "alpha is -1"),
        ({"beta": -0.5}, ValueError, "beta is -0.5"),
        ({"beta": math.nan}, ValueError, "beta is nan"),
        ({"alpha": torch.ones(())}, TypeError, "alpha must be a number"),
        ({"base": 0}, ValueError, "base is 0"),
        ({"start": -1}, ValueError, "start is -1"),
        ({"start": 2**31}, ValueError, "start is 2147483648"),
        ({"start": 1.5}, TypeError, "start must be an int"),
        ({"start": torch.zeros(2)}, TypeError, "start has dtype"),
        ({"start": torch.tensor([1, 2, 3])}, ValueError, r"start has shape \[3\], expected \[2\]"),
    ]:
        with pytest.raises(error, match=match):
            add_position_encoding(torch.zeros(2, 1, 2), **options)


def test_start_may_advance_before_backward(device):
    x = torch.ones(2, 1, 4, device=device, requires_grad=True)
    start = torch.tensor([3, 5], device=device)
    out = add_position_encoding(x, alpha=2.0, start=start)
    start += 1
    out.sum().backward()
    assert x.grad.eq(2).all()

from functools import partial

import pytest
import torch

from paddle_ops import lengths_to_offsets, sequence_pad, sequence_reverse, sequence_unpad
from tests import reference
from tests.sequence.compare import (
    BROADCASTS,
    LAYOUTS,
    WIDTHS,
    assert_golden,
    assert_golden_case,
    assert_gradcheck,
    assert_matches,
    every_other,
)
from tests.sequence.operators import CASES
from tests.support import exact, golden_cases, offsets_of, raises_in_kernel


@pytest.mark.parametrize("case", golden_cases("sequence_reverse"))
def test_golden_reverse(case, device):
    assert_golden_case(partial(sequence_reverse, offsets=case["offsets"]), case, ["x"], device)


@pytest.mark.parametrize("case", golden_cases("sequence_pad"))
def test_golden_pad(case, device):
    def pad(x):
        length = None if case["padded_length"] == -1 else case["padded_length"]
        fill = case["pad_value"].to(device)
        padded, lengths = sequence_pad(x, case["offsets"], pad_value=fill, length=length)
        assert_golden(lengths, case["out_lengths"])
        return padded

    assert_golden_case(pad, case, ["x"], device)


@pytest.mark.parametrize("case", golden_cases("sequence_unpad"))
def test_golden_unpad(case, device):
    def unpad(padded):
        x, offsets = sequence_unpad(padded, case["lengths"])
        assert_golden(offsets, case["out_offsets"])
        return x

    assert_golden_case(unpad, case, ["x"], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["reverse", "unpad"])
def test_widths(name, dtype, device):
    functions = CASES[name].on(offsets_of([3, 0, 2], device))
    for width in WIDTHS:
        assert_matches(*functions, exact(5, width, dtype=dtype, device=device))


def test_unpad_takes_any_strides(device):
    lengths = torch.tensor([2, 0, 4], dtype=torch.int32, device=device)
    for layout in LAYOUTS + BROADCASTS:
        assert_matches(
            lambda padded: sequence_unpad(padded, every_other(lengths), total=6)[0],
            partial(reference.sequence_unpad, lengths=lengths),
            exact(3, 5, 8, device=device),
            layout=layout,
        )


@pytest.mark.wiring
@pytest.mark.parametrize("shape", [(), (1,), (2,)], ids=str)
def test_a_tensor_pad_value_gets_a_gradient(shape, device):
    def pad(x, fill):
        return sequence_pad(x, offsets_of([1, 0, 2], device), pad_value=fill, length=3)[0]

    assert_gradcheck(pad, exact(3, 2, device=device), torch.ones(shape, device=device))


def test_a_pad_length_that_is_too_short():
    with raises_in_kernel(ValueError, "length is 2, but the longest sequence has 3 rows"):
        sequence_pad(exact(4, 2), offsets_of([1, 3]), length=2)


def test_a_wrong_total():
    with raises_in_kernel(ValueError, r"offsets\[2\] is 3, expected the last entry to be 4"):
        sequence_unpad(exact(2, 2, 1), torch.tensor([1, 2]), total=4)


@pytest.mark.wiring
def test_lengths_to_offsets(device):
    for lengths in ([], [0], [2, 0, 3], [2**31 - 1, 2**31 - 1]):
        offsets = lengths_to_offsets(torch.tensor(lengths, dtype=torch.int32, device=device))
        torch.testing.assert_close(offsets, offsets_of(lengths, device))


@pytest.mark.wiring
def test_bad_arguments():
    pad, unpad = partial(sequence_pad, exact(2, 3, 4)), partial(sequence_unpad, exact(2, 3, 4))
    for call, error, match in [
        (lambda: pad(length=-1), ValueError, "length is -1"),
        (lambda: pad(pad_value=exact(3)), ValueError, r"pad_value has shape \[3\], expected \[4\]"),
        (lambda: unpad(torch.tensor([1, 4])), ValueError, r"lengths\[1\] is 4, .* at most .* 3"),
        (lambda: unpad(torch.tensor([-1, 2])), ValueError, r"lengths\[0\] is -1"),
        (lambda: unpad(torch.tensor([1])), ValueError, r"lengths has shape \[1\], expected \[2\]"),
        (lambda: lengths_to_offsets(torch.tensor([1, -2])), ValueError, r"lengths\[1\] is -2"),
        (lambda: lengths_to_offsets(torch.ones(2)), TypeError, "lengths has dtype"),
    ]:
        with pytest.raises(error, match=match):
            call()

from functools import partial
from itertools import product

import pytest
import torch

from paddle_ops import row_conv
from tests import reference
from tests.sequence.compare import WIDTHS, assert_golden_case, assert_matches
from tests.support import exact, golden_cases, offsets_of

OFFSETS = offsets_of([0, 1, 9, 2, 0, 4])


def assert_convolves(width, start, length, device):
    assert_matches(
        lambda x, weight: row_conv(x, OFFSETS.to(device), weight, context_start=start),
        lambda x, weight: reference.row_conv(x, OFFSETS, weight, None, start),
        exact(16, width, device=device),
        exact(length, width, device=device),
    )


@pytest.mark.parametrize("case", golden_cases("row_conv"))
def test_golden(case, device):
    assert_golden_case(
        lambda x, weight: row_conv(x, case.get("offsets"), weight), case, ["x", "filter"], device
    )


def test_windows(device):
    for start, length in product([-12, -3, 0, 2], [1, 4, 20]):
        assert_convolves(5, start, length, device)


def test_widths(device):
    for width in WIDTHS:
        assert_convolves(width, -1, 3, device)


def test_the_causal_form_is_a_left_padded_depthwise_conv1d(device):
    def conv1d(x, weight, bias):
        return torch.conv1d(x.mT, weight.T[:, None], bias, padding=3, groups=5)[..., :9].mT

    inputs = [exact(*shape, device=device) for shape in [(2, 9, 5), (4, 5), (5,)]]
    assert_matches(lambda x, w, b: row_conv(x, None, w, b, context_start=-3), conv1d, *inputs)


@pytest.mark.wiring
def test_bad_arguments():
    convolve = partial(row_conv, exact(16, 2), OFFSETS, weight=exact(3, 2))
    for options, error, match in [
        ({"weight": exact(2, 3)}, ValueError, r"weight has shape \[2, 3\], expected \[2, 2\]"),
        ({"weight": exact(0, 2)}, ValueError, r"weight has shape \[0, 2\]"),
        ({"weight": exact(3, 2).half()}, TypeError, "weight has dtype torch.float16"),
        ({"bias": exact(3)}, ValueError, r"bias has shape \[3\], expected \[2\]"),
        ({"context_start": 0.5}, TypeError, "context_start must be an int"),
    ]:
        with pytest.raises(error, match=match):
            convolve(**options)

from functools import partial
from itertools import product

import pytest
import torch

from paddle_ops import sequence_conv
from tests import reference
from tests.sequence.compare import (
    LAYOUTS,
    assert_convolved,
    assert_golden_case,
    assert_matches,
    largest_allocation,
    with_gradients,
)
from tests.support import DTYPES, exact, golden_cases, offsets_of, thinned

pytestmark = pytest.mark.usefixtures("route")


def assert_convolves(lengths, width, columns, window=(-1, 3), extras=True, layout=None, **options):
    (start, length), offsets = window, offsets_of(lengths, options["device"])
    padding_rows = max(0, -start) + max(0, start + length - 1)
    assert_matches(
        lambda x, w, b, p: sequence_conv(x, offsets, w, b, context_start=start, padding_weight=p),
        lambda x, w, b, p: reference.sequence_conv(x, offsets, w, b, start, p),
        exact(sum(lengths), width, **options),
        exact(length * width, columns, **options),
        exact(columns, **options) if extras else None,
        exact(padding_rows, width, **options) if extras else None,
        compare=assert_convolved,
        layout=layout or torch.clone,
    )


@pytest.mark.parametrize("case", golden_cases("sequence_conv"))
def test_golden(case, device):
    def convolve(x, weight, padding):
        start = case["context_start"]
        return sequence_conv(
            x, case["offsets"], weight, context_start=start, padding_weight=padding
        )

    assert_golden_case(convolve, case, ["x", "filter", "padding"], device)


def test_nothing_leaks_across_a_boundary(device):
    x = torch.tensor([[1.0], [2.0], [10.0], [20.0]], device=device)
    out = sequence_conv(x, offsets_of([2, 2], device), torch.ones(3, 1, device=device))
    assert out.flatten().tolist() == [3, 3, 30, 30]


def test_windows(device):
    for start, length, extras in thinned(product([-5, -1, 0, 3], [1, 2, 7], [False, True]), 5):
        assert_convolves([0, 1, 30, 2, 0, 4], 6, 5, (start, length), extras, device=device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes_around_the_panels(dtype, device):
    sizes = [(1, 1), (8, 16), (5, 17), (7, 33), (13, 64), (130, 7), (16, 130)]
    for width, columns in thinned(sizes, 2):
        assert_convolves([3, 0, 20, 7], width, columns, dtype=dtype, device=device)
    for columns in thinned([3, 150], 2):
        assert_convolves([239, 1, 4200, 2], 2, columns, dtype=dtype, device=device)


def test_strides(device):
    for layout in LAYOUTS:
        assert_convolves([3, 0, 50], 8, 4, layout=layout, device=device)


def test_empty_shapes(device):
    assert_convolves([0, 0], 4, 3, device=device)
    assert_convolves([2, 1], 4, 0, device=device)
    bias = exact(3, device=device)
    x, weight = torch.ones(2, 0, device=device), torch.ones(0, 3, device=device)
    assert torch.equal(sequence_conv(x, offsets_of([2]), weight, bias), bias.expand(2, 3))


@pytest.mark.wiring
def test_the_projection_is_never_held():
    x, weight, bias, padding = inputs = exact(5000, 8), exact(56, 8), exact(8), exact(6, 8)
    saved = []

    def convolve(x, weight, bias, padding):
        return sequence_conv(x, offsets_of([2000, 3000]), weight, bias, padding_weight=padding)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        largest = largest_allocation(lambda: with_gradients(convolve, inputs, torch.ones_like))
    assert x.nbytes <= largest < 1.1 * x.nbytes
    assert {t.data_ptr() for t in saved if t.is_floating_point()} <= {
        t.data_ptr() for t in (x, weight, bias, padding)
    }


@pytest.mark.wiring
def test_bad_arguments():
    convolve = partial(sequence_conv, exact(4, 2), offsets_of([4]), weight=exact(6, 3))
    for options, error, match in [
        ({"weight": exact(5, 3)}, ValueError, r"weight has shape \[5, 3\], expected \[L \* 2, M\]"),
        ({"weight": exact(0, 3)}, ValueError, r"weight has shape \[0, 3\]"),
        ({"weight": exact(3, 2, 3)}, ValueError, "weight has shape .* expected 2 dimensions"),
        ({"weight": exact(6, 3).double()}, TypeError, "weight has dtype torch.float64"),
        ({"bias": exact(2)}, ValueError, r"bias has shape \[2\], expected \[3\]"),
        ({"padding_weight": exact(1, 2)}, ValueError, r"padding_weight .* expected \[2, 2\]"),
    ]:
        with pytest.raises(error, match=match):
            convolve(**options)

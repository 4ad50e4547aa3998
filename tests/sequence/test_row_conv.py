from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from paddle_ops import row_conv
from tests import reference
from tests.sequence.compare import (
    LAYOUTS,
    WIDTHS,
    assert_golden_case,
    assert_matches,
    with_gradients,
)
from tests.support import DTYPES, EMULATED, assert_near, exact, golden_cases, offsets_of, thinned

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
    for start, length in product([-12, -7, -3, 0, 2], [1, 4, 5, 8, 20]):
        assert_convolves(5, start, length, device)


def test_widths(device):
    for width in WIDTHS:
        assert_convolves(width, -1, 3, device)


def test_the_causal_form_is_a_left_padded_depthwise_conv1d(device):
    def conv1d(x, weight, bias):
        return torch.conv1d(x.mT, weight.T[:, None], bias, padding=3, groups=5)[..., :9].mT

    inputs = [exact(*shape, device=device) for shape in [(2, 9, 5), (4, 5), (5,)]]
    assert_matches(lambda x, w, b: row_conv(x, None, w, b, context_start=-3), conv1d, *inputs)


def assert_near_for_sums(actual, expected):
    """A filter's gradient adds up many rounded terms."""
    scale = max(1, expected.abs().max().item()) if expected.numel() else 1
    error = scale * (2 * torch.finfo(actual.dtype).eps + 1e-13)
    error *= 8 if actual.dtype is torch.float32 else 1
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=error)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("start", "length"), [(-3, 4), (0, 2), (-2, 7), (-9, 10), (1, 3)])
def test_silu(start, length, dtype, device):
    """Strips of rows and panels of columns end inside the batch."""
    offsets = offsets_of([0, 1, 130, 2, 0, 3, 17, 105])
    for width in (5, 16) if EMULATED else (5, 296):
        shapes = (258, width), (length, width), (width,)
        options = {"context_start": start, "activation": "silu"}
        assert_matches(
            lambda x, w, b, options=options: row_conv(x, offsets.to(device), w, b, **options),
            lambda x, w, b: F.silu(reference.row_conv(x, offsets, w, b, start)),
            *(exact(*shape, dtype=dtype, device=device) for shape in shapes),
            compare=assert_near_for_sums,
        )


def test_silu_far_from_zero(device):
    x = torch.tensor([[[-1e30], [-200.0], [-20.0], [0.0], [20.0], [200.0], [1e30]]], device=device)
    assert_matches(
        lambda x: row_conv(x, None, x.new_ones(1, 1), activation="silu"),
        F.silu,
        x,
        compare=assert_near,
    )


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("length", "width"), [(1, 8), (2, 8), (4, 264), (6, 8), (11, 8)])
def test_states_and_their_gradients(length, width, activation, device):
    offsets, finish = offsets_of([0, 1, 150, 2, 0, 4]), F.silu if activation else torch.clone
    options = {"context_start": 1 - length, "activation": activation, "return_final_state": True}

    def ours(x, weight, bias, state):
        y, final = row_conv(x, offsets.to(device), weight, bias, initial_state=state, **options)
        return torch.cat([y, final.flatten(0, 1)])

    def theirs(x, weight, bias, state):
        state = x.new_zeros(6, length - 1, width) if state is None else state
        y, final = reference.row_conv_from(state, x, offsets, weight, bias)
        return torch.cat([finish(y), final.flatten(0, 1)])

    shapes = (157, width), (length, width), (width,), (6, length - 1, width)
    *inputs, state = (exact(*shape, device=device) for shape in shapes)
    for layout in thinned(LAYOUTS, 3):
        assert_matches(ours, theirs, *inputs, state, compare=assert_near_for_sums, layout=layout)
    assert_matches(ours, theirs, *inputs, None, compare=assert_near_for_sums)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [4, 7, 12])
def test_pieces_of_any_length_give_the_bits_of_one_pass(length, dtype, device):
    pieces = torch.tensor([[0, 1, 1, 0, 2, 60], [70, 0, 0, 1, 3, 1], [0, 0, 0, 0, 0, 0]])
    sequences = [torch.randn(int(n), 24).to(device, dtype) for n in pieces.sum(1)]
    weight, bias = torch.randn(length, 24).to(device, dtype), torch.randn(24).to(device, dtype)

    def feed(parts, state):
        sizes = [len(part) for part in parts]
        options = {"activation": "silu", "initial_state": state, "return_final_state": True}
        batch = torch.cat(parts), offsets_of(sizes, device)
        y, state = row_conv(*batch, weight, bias, context_start=1 - length, **options)
        return y.split(sizes), state

    results, state = [], None
    for parts in zip(*(s.split(sizes.tolist()) for s, sizes in zip(sequences, pieces))):
        ys, state = feed(parts, state)
        results.append(ys)
    whole, final = feed(sequences, None)
    assert all(torch.equal(torch.cat(ys), y) for ys, y in zip(zip(*results), whole))
    assert torch.equal(state, final)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_state_of_an_empty_sequence_reaches_no_gradient(activation, device):
    def convolve(x, weight, state):
        options = {"context_start": -2, "activation": activation, "initial_state": state}
        return row_conv(x, offsets_of([4, 0, 1], device), weight, **options)

    inputs = [exact(*shape, device=device) for shape in ((5, 300), (3, 300), (3, 2, 300))]
    expected = with_gradients(convolve, inputs, torch.ones_like)
    inputs[2][1] = torch.nan
    actual = with_gradients(convolve, inputs, torch.ones_like)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.wiring
def test_second_derivatives_through_silu_and_a_state(device):
    def convolve(x, weight, state):
        options = {"activation": "silu", "initial_state": state, "return_final_state": True}
        return row_conv(x, offsets_of([1, 0, 3], device), weight, context_start=-2, **options)

    shapes = (4, 2), (3, 2), (3, 2, 2)
    leaves = [exact(*s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    assert torch.autograd.gradcheck(convolve, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, leaves, fast_mode=True)


@pytest.mark.wiring
def test_bad_arguments():
    convolve = partial(row_conv, exact(16, 2), OFFSETS, weight=exact(3, 2))
    for options, error, match in [
        ({"weight": exact(2, 3)}, ValueError, r"weight has shape \[2, 3\], expected \[2, 2\]"),
        ({"weight": exact(0, 2)}, ValueError, r"weight has shape \[0, 2\]"),
        ({"weight": exact(3, 2).half()}, TypeError, "weight has dtype torch.float16"),
        ({"bias": exact(3)}, ValueError, r"bias has shape \[3\], expected \[2\]"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"return_final_state": True}, ValueError, "causal window, which is -2"),
        (
            {"context_start": -2, "initial_state": exact(6, 2, 3)},
            ValueError,
            r"initial_state has shape \[6, 2, 3\], expected \[6, 2, 2\]",
        ),
        ({"context_start": 0.5}, TypeError, "context_start must be an int"),
    ]:
        with pytest.raises(error, match=match):
            convolve(**options)

from functools import partial
from itertools import product

import pytest
import torch

import paddle_ops as ops
from tests import reference
from tests.sequence.compare import (
    assert_golden,
    assert_golden_case,
    assert_gradcheck,
    assert_honours_out,
    assert_matches,
    with_gradients,
)
from tests.support import (
    DTYPES,
    EMULATED,
    assert_rounded_once,
    exact,
    golden_cases,
    offsets_of,
    raises_in_kernel,
    thinned,
)

WINDOW = {"context_start": -1, "context_length": 3}
OFFSETS = offsets_of([2, 0, 4, 1])


def expected_for(x, padding, grad, offsets=OFFSETS, start=-1, length=3):
    """The result and the gradients of x and of the padding, which counts as zeros if it is None."""
    if padding is None:
        padding = x.new_zeros(max(0, -start) + max(0, start + length - 1), x.shape[1])
    results = with_gradients(
        lambda x, padding: reference.context_projection(x, offsets, start, length, padding),
        [x.cpu().double(), padding.cpu().double()],
        grad.cpu().double(),
    )
    return [result.detach() for result in results]


@pytest.mark.parametrize("case", golden_cases("context_projection"))
def test_golden(case, device):
    offsets, window = case["offsets"].to(device), {key: case[key] for key in WINDOW}
    assert_golden_case(
        lambda x, padding: ops.context_projection(x, offsets, padding_weight=padding, **window),
        case,
        ["x", "padding"],
        device,
    )
    both = ops.context_projection_backward(case["grad_out"].to(device), offsets, **window)
    assert_golden(both[0], case["grad_x"])
    if "padding" in case:
        assert_golden(both[1], case["grad_padding"])


def _assign_then_accumulate(device, x, padding, grad, offsets, starts, window):
    x, grad, offsets = x.to(device), grad.to(device), offsets.to(device)
    padding = None if padding is None else padding.to(device)
    forward = partial(ops.context_projection, x, offsets, padding_weight=padding, **window)
    backward = partial(ops.context_projection_backward, grad, offsets, **window)
    outs = [start.to(device, copy=True) for start in starts]
    forward(out=outs[0], accumulate=True)
    backward(out=outs[1:], accumulate=True)
    return torch.cat([result.flatten() for result in (forward(), *backward(), *outs)]).cpu()


@pytest.mark.parametrize("start", [-5, -3, -1, 0, 3])
@pytest.mark.parametrize("length", [1, 2, 5, 7])
def test_paddles_grid(start, length, device):
    window = {"context_start": start, "context_length": length}
    padding_rows = max(0, -start) + max(0, start + length - 1)
    grid = product([False, True], [1, 2, 5, 20, 100], [15, 32, 63, 128, 200])
    for has_padding, total, width in thinned(grid, 9):
        cuts = torch.randint(0, total + 1, (int(torch.randint(0, 5, ())),)).sort().values
        offsets = torch.tensor([0, *cuts, total])
        x, grad = exact(total, width), exact(total, length * width)
        padding = exact(padding_rows, width) if has_padding else None
        assigned = expected_for(x, padding, grad, offsets, start, length)
        starts = [exact(*result.shape) for result in assigned]
        expected = torch.cat([r.flatten() for r in (*assigned, *map(torch.add, assigned, starts))])
        arguments = x, padding, grad, offsets, starts, window
        on_cpu = _assign_then_accumulate("cpu", *arguments)
        assert torch.equal(on_cpu, expected.float()), (has_padding, total, width)
        if device != "cpu":
            assert torch.equal(_assign_then_accumulate(device, *arguments), on_cpu)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [5, 16])
def test_out(dtype, width, device):
    x, padding, grad = (
        exact(*shape, dtype=dtype, device=device)
        for shape in [(7, width), (2, width), (7, 3 * width)]
    )
    calls = [
        partial(ops.context_projection, x, padding_weight=padding),
        partial(ops.context_projection_backward_data, grad),
        partial(ops.context_projection_backward_weight, grad),
    ]
    for call, expected in zip(calls, expected_for(x, padding, grad)):
        f = partial(call, OFFSETS.to(device), **WINDOW)
        assert_rounded_once(f(), expected)
        assert_honours_out(f, expected, dtype, device)


@pytest.mark.parametrize("accumulate", [False, True])
def test_out_may_overlap_an_input(accumulate, device):
    options = {"offsets": OFFSETS.to(device), "accumulate": accumulate, **WINDOW}
    memory = exact(7, 12, device=device)
    old = memory.cpu().clone()

    def parts(tensor):
        return tensor.view(-1)[:28].view(7, 4), tensor.view(-1)[28:36].view(2, 4)

    projected, *gradients = expected_for(*parts(old), old)
    x, padding = parts(memory)
    ops.context_projection(x, padding_weight=padding, out=memory, **options)
    assert_rounded_once(memory, projected + old * accumulate)

    ops.context_projection_backward(memory.copy_(old), out=parts(memory), **options)
    for actual, gradient, before in zip(parts(memory), gradients, parts(old)):
        assert_rounded_once(actual, gradient + before * accumulate)


@pytest.mark.wiring
@pytest.mark.parametrize("kept", [0, 1])
def test_none_in_out_skips_that_gradient(kept):
    grad = exact(7, 12)
    expected = expected_for(exact(7, 4), None, grad)[1 + kept]
    out = [None, None]
    out[kept] = torch.empty(expected.shape)
    result = ops.context_projection_backward(grad, OFFSETS, out=out, **WINDOW)
    assert result[kept] is out[kept] and result[1 - kept] is None
    assert_rounded_once(out[kept], expected)


@pytest.mark.wiring
@pytest.mark.parametrize("form", ["dense", "jagged"])
def test_out_and_backward_in_the_other_forms(form):
    offsets = offsets_of([3, 3] if form == "dense" else [1, 5])

    def shaped(rows):
        if form == "dense":
            return rows.view(2, 3, -1)
        return torch.nested.nested_tensor_from_jagged(rows, offsets)

    x, grad, out = exact(6, 4), exact(6, 12), torch.ones(6, 12)
    expected = expected_for(x, None, grad, offsets)
    ops.context_projection(shaped(x), out=shaped(out), accumulate=True, **WINDOW)
    assert_rounded_once(out, expected[0] + 1)
    grad_x, grad_padding = ops.context_projection_backward(shaped(grad), **WINDOW)
    assert grad_x.shape == shaped(x).shape
    assert_rounded_once(grad_x.values() if grad_x.is_nested else grad_x.view(6, 4), expected[1])
    assert_rounded_once(grad_padding, expected[2])
    with pytest.raises(ValueError, match="out "):
        ops.context_projection(shaped(x), out=out, **WINDOW)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_padding_gradient_over_many_sequences_rounds_once(dtype, device):
    count = 600 if EMULATED else 20_000
    for width in (3, 8):
        grad = exact(count, 2, 3 * width, dtype=dtype, device=device)
        edges = torch.stack([grad[:, 0, :width], grad[:, 1, -width:]])
        actual = ops.context_projection_backward_weight(grad, **WINDOW)
        assert_rounded_once(actual, edges.double().sum(1))


@pytest.mark.parametrize(("start", "length"), [(0, 1), (-40, 2), (40, 2), (-20, 45)])
def test_windows_beyond_every_sequence_or_without_padding_rows(start, length, device):
    window = {"context_start": start, "context_length": length}
    padding = exact(max(0, -start) + max(0, start + length - 1), 3, device=device)
    assert_matches(
        lambda x, p: ops.context_projection(x, OFFSETS.to(device), padding_weight=p, **window),
        lambda x, p: reference.context_projection(x, OFFSETS, start, length, p),
        exact(7, 3, device=device),
        padding,
    )


def test_unread_padding_rows_may_hold_nan(device):
    padding = torch.tensor([[5.0], [torch.nan], [torch.nan]], device=device)
    x = torch.ones(2, 1, 1, device=device)
    out = ops.context_projection(x, context_start=-3, context_length=1, padding_weight=padding)
    assert out.flatten().tolist() == [5, 5]


def test_gradcheck_of_the_backward_operators(device):
    backward = partial(ops.context_projection_backward, offsets=OFFSETS.to(device), **WINDOW)
    assert_gradcheck(backward, exact(7, 3, device=device))


def test_bad_offsets_write_nothing():
    out = torch.zeros(4, 3)
    with raises_in_kernel(ValueError, r"offsets\[2\] is 3"):
        ops.context_projection(torch.ones(4, 1), torch.tensor([0, 2, 3]), out=out, **WINDOW)
    assert EMULATED or not out.any()


@pytest.mark.wiring
def test_bad_arguments():
    x, grad_x = exact(7, 4), torch.zeros(7, 4)
    forward = partial(ops.context_projection, x, OFFSETS, context_length=3)
    backward = partial(ops.context_projection_backward, exact(7, 12), OFFSETS, context_length=3)
    learnt = torch.zeros(2, 4, requires_grad=True)
    for call, options, error, match in [
        (forward, {"context_length": 0}, ValueError, "context_length is 0"),
        (forward, {"context_length": 2.0}, TypeError, "context_length must be an int"),
        (forward, {"context_start": 2**40}, ValueError, "context_start is 1099511627776"),
        (forward, {"padding_weight": x[:3]}, ValueError, r"\[3, 4\], expected \[2, 4\]"),
        (forward, {"padding_weight": x[:2].double()}, TypeError, "padding_weight has dtype"),
        (forward, {"padding_weight": learnt, "out": exact(7, 12)}, RuntimeError, "requires grad"),
        (backward, {"context_length": 5}, ValueError, "width 12, expected a multiple"),
        (backward, {"out": grad_x}, TypeError, "out must be a pair"),
        (backward, {"out": (grad_x, exact(3, 4))}, ValueError, r"out has shape \[3, 4\]"),
        (backward, {"out": (grad_x, learnt)}, RuntimeError, "requires grad"),
    ]:
        with pytest.raises(error, match=match):
            call(**options)
    assert not grad_x.any()

"""Checks that sequence, sparse and row operators all go through."""

import pytest
import torch

from paddle_ops.sequence import conv_routes
from tests.support import assert_near, assert_rounded_once, exact, thinned

# The CPU has a kernel for each register count, and these widths reach them all.
_WIDE = [47, 48, 49, 63, 64, 65, 77, 81, 90, 100, 111, 116, 127, 128, 129, 200, 260, 512]
WIDTHS = thinned([*range(1, 37), *_WIDE], 7)


def _inside(x, shape, select):
    """A copy of `x` that is a view of a larger tensor, with poison around it."""
    return select(x.new_full(shape, torch.nan if x.is_floating_point() else -1)).copy_(x)


def column_major(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def every_other(x):
    return _inside(x, (*x.shape, 2), lambda room: room[..., 1])


def gapped_rows(x):
    return _inside(x, (*x.shape[:-1], x.shape[-1] + 3), lambda room: room[..., 1:-2])


def misaligned(x):
    return _inside(x, (x.numel() + 1,), lambda room: room[1:].view(x.shape))


LAYOUTS = [torch.clone, column_major, every_other, gapped_rows, misaligned]
BROADCASTS = [lambda x: x[:1].expand_as(x), lambda x: x[..., :1].expand_as(x)]


def with_gradients(f, inputs, grad):
    """The result of `f`, then the gradient of each input. `grad` may be `grad(result)`."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    out = f(*leaves)
    wanted = [x for x in leaves if x is not None]
    grad = grad(out) if callable(grad) else grad
    return [out, *torch.autograd.grad(out, wanted, grad, materialize_grads=True)]


def assert_matches(f, reference, *inputs, compare=assert_rounded_once, layout=lambda x: x):
    """Compares the result and all gradients with those of a float64 reference."""
    inputs = [None if x is None else layout(x) for x in inputs]
    like, grads = next(x for x in inputs if x is not None), []

    def draw(out):
        grads.append(layout(exact(*out.shape, dtype=like.dtype, device=like.device)))
        return grads[0]

    actual = with_gradients(f, inputs, draw)
    wide = [None if x is None else x.cpu().double() for x in inputs]
    expected = with_gradients(reference, wide, grads[0].cpu().double())
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.dtype, ours.device) == (like.dtype, like.device)
        try:
            compare(ours, theirs)
        except AssertionError as error:
            shapes = [None if x is None else list(x.shape) for x in inputs]
            raise AssertionError(f"output {i} differs for inputs {shapes}: {error}") from None


def assert_convolved(actual, expected):
    """cuDNN and oneDNN may round a half-precision sum before they add the rest, as for `Conv1d`."""
    is_library = actual.is_cuda or conv_routes.cpu_multiplies(actual.dtype)
    if actual.element_size() > 2 or not is_library or actual.numel() == 0:
        return assert_rounded_once(actual, expected)
    error = 2 * torch.finfo(actual.dtype).eps * max(1, expected.abs().max().item())
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=error)


def assert_golden(actual, golden, rounded=False):
    tolerance = {torch.float32: 5e-6, torch.float64: 1e-11}[golden.dtype] if rounded else 0
    torch.testing.assert_close(actual.detach().cpu(), golden, rtol=tolerance, atol=tolerance)


def assert_golden_case(f, case, names, device, rounded=False):
    """`f` takes the inputs called `names`, with None for those that the case lacks."""
    inputs = [case[name].to(device) if name in case else None for name in names]
    results = with_gradients(f, inputs, case["grad_out"].to(device))
    keys = ["out", *(f"grad_{name}" for name in names if name in case)]
    assert keys[1] in case
    for key, result in zip(keys, results, strict=True):
        if key in case:
            assert_golden(result, case[key], rounded)


def assert_honours_out(f, expected, dtype, device):
    """`f(out=, accumulate=)` must assign or add `expected` in any layout, and touch no more."""
    for layout in LAYOUTS:
        for accumulate in (False, True):
            start = exact(*expected.shape, dtype=dtype, device=device)
            out = layout(start.clone() if accumulate else torch.full_like(start, torch.nan))
            version = out._version
            assert f(out=out, accumulate=accumulate) is out
            assert_rounded_once(out, expected + start.cpu() if accumulate else expected)
            assert out._version > version
            room = out if out._base is None else out._base
            assert room.isnan().sum() == room.numel() - out.numel()

    good = torch.zeros(expected.shape, dtype=dtype, device=device)
    other_dtype = torch.float32 if dtype == torch.float64 else torch.float64
    for out, error, match in [
        (torch.cat([good, good]), ValueError, "out has shape"),
        (good.to(other_dtype), TypeError, "out has dtype"),
        (good.clone().requires_grad_(), RuntimeError, "requires grad"),
    ]:
        with pytest.raises(error, match=match):
            f(out=out, accumulate=False)
        assert not out.any()
    with pytest.raises(ValueError, match="needs an `out`"):
        f(out=None, accumulate=True)


def assert_softmax(f, reference, total, x):
    """`total` gives each entry its segment's sum. The gradient starts from the rounded result."""
    grad = exact(*x.shape, dtype=x.dtype, device=x.device)
    out, by_x = with_gradients(f, [x], grad)
    assert out.dtype == by_x.dtype == x.dtype
    assert_near(out, reference(x))
    y, grad = out.detach().cpu().double(), grad.cpu().double()
    assert_near(by_x, y * (grad - total(grad * y)))


def assert_gradcheck(f, *inputs):
    leaves = [torch.randn_like(x, dtype=torch.float64).requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(f, leaves)


def assert_reproducible(f, *inputs):
    """The result and gradients must not change by a bit with the run or the number of threads."""
    threads, runs = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(1)
            runs.append(with_gradients(f, inputs, torch.randn_like))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def largest_allocation(f):
    """The most CPU memory, in bytes, that any one allocation inside `f` takes."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        f()
    return max(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")

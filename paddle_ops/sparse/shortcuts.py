"""Routes for plain eager products, whose operands need no casting, copying or refusing.

The layers of the general route add a tenth to a product that takes 100 us. Each function here
returns None for a call that it does not serve, and leaves all errors to that route.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from paddle_ops._core.checks import FLOATS
from paddle_ops._core.operator import is_plain, needs_derivative
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.loop import segment_dot_out, segment_sum_out
from paddle_ops.sparse.products import product_gradients


def _are_ready(a: Any, b: Any, pattern: Segments) -> bool:
    if a is None or b is None or pattern.transposed or not is_plain(a, b):
        return False
    if forward_ad._current_level >= 0 or torch._C._is_any_autocast_enabled():
        return False
    device, dtype = pattern.offsets.device, a.dtype
    for x in (a, b):
        if x.layout is not torch.strided or x.is_nested or not x.is_contiguous():
            return False
    return dtype is b.dtype and dtype in FLOATS and a.device == device and b.device == device


def _multiply(values: Tensor, dense: Tensor, pattern: Segments) -> Tensor:
    offsets, indices, order, _, _ = pattern
    _, *sizes = dense.shape
    out = dense.new_empty(offsets.shape[0] - 1, *sizes)
    segment_sum_out(out, dense, offsets, indices, order, values, 1, None, True, 0, 0.0, None)
    return out


class PlainSpmm(torch.autograd.Function):
    """`Spmm` without its options, which would add a tenth to a tiny training step."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, dense: Tensor, pattern: Segments) -> Tensor:
        by_values, by_dense, _ = ctx.needs_input_grad
        offsets, indices, order, ctx.minor, _ = pattern
        ctx.save_for_backward(
            values if by_dense else None, dense if by_values else None, offsets, indices, order
        )
        ctx.set_materialize_grads(False)
        return _multiply(values, dense, pattern)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        values, dense, offsets, indices, order = ctx.saved_tensors
        pattern, needs = Segments(offsets, indices, order, ctx.minor), ctx.needs_input_grad
        return *product_gradients(needs, values, dense, grad, (None, True), False, pattern), None


# Skips the Python half of `apply`, whose checks `is_plain` has made.
_record = super(torch.autograd.Function, PlainSpmm).apply


def product(pattern: Segments, values: Any, dense: Any) -> Tensor | None:
    """`pattern @ dense`, for a matrix or a vector."""
    if not _are_ready(values, dense, pattern):
        return None
    shape = dense.shape
    if values.ndim != 1 or len(shape) not in (1, 2) or shape[0] != pattern.minor:
        return None
    if not (torch.is_grad_enabled() and (values.requires_grad or dense.requires_grad)):
        return _multiply(values, dense, pattern)
    if len(shape) == 1:
        return _record(values, dense.unsqueeze(1), pattern).squeeze(1)
    return _record(values, dense, pattern)


def sampled_product(a: Any, b: Any, pattern: Segments) -> Tensor | None:
    """The values of `a @ b.T` on `pattern`, if no gradient is wanted."""
    if not _are_ready(a, b, pattern) or needs_derivative(a, b):
        return None
    offsets, indices, order, minor, _ = pattern
    shape = a.shape
    if len(shape) != 2 or shape[0] + 1 != offsets.shape[0] or b.shape != (minor, shape[1]):
        return None
    out = a.new_empty(pattern.nnz)
    segment_dot_out(out, None, a, b, offsets, indices, order, None, 1, None, True, None)
    return out

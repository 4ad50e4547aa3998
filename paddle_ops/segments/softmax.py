"""Softmax over each segment, column by column."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from paddle_ops._core.function import Function, Saved
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.strides import row_major
from paddle_ops.segments.convert import by_rows
from paddle_ops.segments.layout import SEGMENTS, Segments
from paddle_ops.segments.reduce import segment_broadcast, segment_sum

_softmax_out = declare_kernel(
    "segment_softmax_out", "Tensor(a!) out, Tensor x, Tensor? y, Tensor offsets, Tensor? order"
)


class SegmentSoftmax(Function):
    schema = f"segment_softmax(Tensor x, {SEGMENTS}) -> Tensor"
    keeps_output = 0

    @staticmethod
    def allocate(x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(*x.shape)

    @staticmethod
    def compute(out: Tensor, x: Tensor, *segments: Any) -> None:
        offsets, _, order = by_rows(*segments)
        _softmax_out(out, row_major(x), None, offsets, order)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        return (softmax_backward(grad, saved.kept, *saved.args[1:]),)

    @classmethod
    def tangent(cls, args: list[Any], tangents: Sequence[Tensor | None], kept: Any) -> Tensor:
        return softmax_backward(tangents[0], kept, *args[1:])  # The Jacobian is symmetric.


def _total(x: Tensor, segments: Sequence[Any]) -> Tensor:
    """Gives each entry the sum over its segment."""
    layout = Segments(*segments)
    return segment_broadcast(segment_sum(x, layout), x.shape[0], layout)


class SoftmaxBackward(Function):
    """y * (grad - total(grad * y))."""

    schema = f"segment_softmax_backward(Tensor grad, Tensor y, {SEGMENTS}) -> Tensor"
    operands = 2

    @staticmethod
    def allocate(grad: Tensor, *_: Any) -> Tensor:
        return grad.new_empty(*grad.shape)

    @staticmethod
    def compute(out: Tensor, grad: Tensor, y: Tensor, *segments: Any) -> None:
        offsets, _, order = by_rows(*segments)
        _softmax_out(out, row_major(grad), row_major(y), offsets, order)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        g, y, *segments = saved.args
        by_g = softmax_backward(grad, y, *segments) if saved.needs[0] else None
        if not saved.needs[1]:
            return (by_g,)
        return by_g, grad * (g - _total(g * y, segments)) - g * _total(grad * y, segments)

    @classmethod
    def tangent(cls, args: list[Any], tangents: Sequence[Tensor | None], kept: Any) -> Tensor:
        g, y, *segments = args
        dg, dy = tangents[:2]
        by_g = 0 if dg is None else softmax_backward(dg, y, *segments)
        by_y = (
            0 if dy is None else dy * (g - _total(g * y, segments)) - y * _total(g * dy, segments)
        )
        return by_g + by_y  # type: ignore[return-value]


segment_softmax = Operator(SegmentSoftmax)
softmax_backward = Operator(SoftmaxBackward)

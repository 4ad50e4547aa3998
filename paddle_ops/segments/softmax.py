"""Softmax over each segment, column by column."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from paddle_ops._core.batching import fold_into_columns
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import for_entry
from paddle_ops.segments.reduce import segment_broadcast, segment_sum

_softmax = entry("segment_softmax")


@operator("segment_softmax")
class SegmentSoftmax(Operator):
    x: Tensor
    segments: Segments

    operands = ("x",)
    keeps = (0,)

    def run(self) -> Tensor:
        return _softmax(self.x, None, *for_entry(self.segments))

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    @classmethod
    def forgotten(cls, needs: frozenset[str]) -> Iterable[str]:
        return cls.operands

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return {"x": SoftmaxBackward(grad, saved.results[0], self.segments).apply()}

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        return SoftmaxBackward(tangents["x"], kept[0], self.segments).apply()  # It is symmetric.

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"x": 1}, 1)


@operator("segment_softmax_backward")
class SoftmaxBackward(Operator):
    """y * (grad - total(grad * y))."""

    grad: Tensor
    y: Tensor
    segments: Segments

    operands = ("grad", "y")

    def run(self) -> Tensor:
        return _softmax(self.grad, self.y, *for_entry(self.segments))

    def fake(self) -> Tensor:
        return self.grad.new_empty(self.grad.shape)

    def _total(self, x: Tensor) -> Tensor:
        """Gives each entry the sum over its segment."""
        return segment_broadcast(segment_sum(x, self.segments), x.shape[0], self.segments)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        g, y, found = self.grad, self.y, {}
        if "grad" in saved.needs:
            found["grad"] = self.but(grad=grad).apply()
        if "y" in saved.needs:
            found["y"] = grad * (g - self._total(g * y)) - g * self._total(grad * y)
        return found

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Any:
        g, y, dy = self.grad, self.y, tangents.get("y")
        by_g = self.but(grad=tangents["grad"]).apply() if "grad" in tangents else 0
        by_y = 0 if dy is None else dy * (g - self._total(g * y)) - y * self._total(g * dy)
        return by_g + by_y

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"grad": 1, "y": 1}, 1)

"""Attention's derivatives from differentiable operators, for forward mode and second derivatives.

These store numbers per edge. Half precision is widened first, so that results round once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paddle_ops._core.autocast import cast_all
from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.operator import Gradients
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.reduce import column_sums, segment_broadcast, segment_sum
from paddle_ops.segments.softmax import SegmentSoftmax, SoftmaxBackward
from paddle_ops.sparse.products import Sddmm, Spmm

_PER_NODE = ("target", "source", "value")


def _without_slack(pattern: Segments) -> Segments:
    """Gives the entries after the last row, which a softmax refuses, a new row and a new column."""
    offsets, indices, order, minor, transposed = pattern
    assert indices is not None
    is_slack = torch.arange(pattern.nnz, device=offsets.device) >= offsets[-1]
    offsets = torch.cat([offsets, offsets.new_full((1,), pattern.nnz)])
    return Segments(offsets, indices.masked_fill(is_slack, minor), order, minor + 1, transposed)


class Composed:
    """Takes an `Attention` call, and the factors `[nnz, H]` of its dropout."""

    def __init__(self, call: Any, kept: Tensor | None) -> None:
        self.dtype, self.wide = call.value.dtype, accumulator_dtype(call.value.dtype)
        self.is_additive, self.factor, self.kept = call.is_additive, call.factor, kept
        self.pattern = _without_slack(call.pattern)
        self.target, self.source, self.value = (
            self._prepared(name, getattr(call, name)) for name in _PER_NODE
        )
        self.weight, bias = cast_all(self.wide, call.weight, call.bias)
        if self.is_additive:
            self.sums = self._of_rows(self.target) + self._of_columns(self.source)
            self.activations = F.leaky_relu(self.sums, self.factor)
            scores = self._weighted(self.activations, self.weight)
        else:
            scores = self._dots(self.target, self.source) * self.factor
        scores = scores if bias is None else scores + bias
        self.softmax = SegmentSoftmax(scores, self.pattern).apply()

    def _prepared(self, name: str, x: Tensor) -> Tensor:
        """Widened, and with zeros for the node that has the slack."""
        x = x.to(self.wide)
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])]) if name in _PER_NODE else x

    def _finished(self, name: str, x: Tensor) -> Tensor:
        return (x.narrow(0, 0, x.shape[0] - 1) if name in _PER_NODE else x).to(self.dtype)

    def _of_rows(self, x: Tensor) -> Tensor:
        return segment_broadcast(x, self.pattern.nnz, self.pattern)

    def _of_columns(self, x: Tensor) -> Tensor:
        return segment_broadcast(x, self.pattern.nnz, self.pattern.t())

    def _dots(self, a: Tensor, b: Tensor) -> Tensor:
        return Sddmm(a, b, pattern=self.pattern).apply()

    @staticmethod
    def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else (x * weight).sum(2)

    def _sloped(self, x: Tensor) -> Tensor:
        return torch.where(self.sums > 0, x, x * self.factor)

    def _dropped(self, x: Tensor) -> Tensor:
        return x if self.kept is None else x * self.kept

    def _through_softmax(self, x: Tensor) -> Tensor:
        return SoftmaxBackward(x, self.softmax, self.pattern).apply()

    def gradients(self, grad: Tensor, needs: frozenset[str]) -> Gradients:
        grad = self._prepared("value", grad)
        by_scores = self._through_softmax(self._dropped(self._dots(grad, self.value)))
        found = {"bias": by_scores}
        if "value" in needs:
            weights = self._dropped(self.softmax)
            found["value"] = Spmm(weights, grad, pattern=self.pattern.t()).apply()
        if "weight" in needs:
            found["weight"] = column_sums(by_scores.unsqueeze(2) * self.activations)
        if self.is_additive:
            spread = by_scores if self.weight is None else by_scores.unsqueeze(2) * self.weight
            by_sums = self._sloped(spread)
        sides: list[tuple[str, Tensor, Segments]] = [
            ("target", self.source, self.pattern),
            ("source", self.target, self.pattern.t()),
        ]
        for name, other, pattern in sides:
            if name in needs and self.is_additive:
                found[name] = segment_sum(by_sums, pattern)
            elif name in needs:
                found[name] = Spmm(by_scores, other, pattern=pattern).apply() * self.factor
        return {name: self._finished(name, found[name]) for name in needs}

    def _score_tangents(self, name: str, x: Tensor) -> Tensor:
        if name == "bias":
            return x
        if name == "weight":
            return self._weighted(self.activations, x)
        if self.is_additive:
            moved = self._of_rows(x) if name == "target" else self._of_columns(x)
            return self._weighted(self._sloped(moved), self.weight)
        pair = (x, self.source) if name == "target" else (self.target, x)
        return self._dots(*pair) * self.factor

    def tangent(self, tangents: dict[str, Tensor]) -> Tensor:
        wide = {name: self._prepared(name, x) for name, x in tangents.items()}
        products = [(self.softmax, wide.pop("value"))] if "value" in wide else []
        if wide:
            first, *rest = (self._score_tangents(name, x) for name, x in wide.items())
            products.append((self._through_softmax(sum(rest, first)), self.value))
        first, *rest = (
            Spmm(self._dropped(weights), x, pattern=self.pattern).apply() for weights, x in products
        )
        return self._finished("value", sum(rest, first))

"""Pools messages that combine a neighbour's row with an edge's.

Only forward mode and second derivatives, which use composed operators, store the messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_last_derivative
from paddle_ops._core.operator import Gradients, Operator, Saved, operator
from paddle_ops.segments.layout import Pooling, Segments
from paddle_ops.segments.plans import for_entry
from paddle_ops.segments.reduce import SegmentExpand, SegmentReduce, segment_broadcast, segment_sum

_aggregate, _aggregate_gradients = entry("aggregate"), entry("aggregate_gradients")


@dataclass(eq=False, repr=False)
class _Messages(Operator):
    x: Tensor
    edge: Tensor
    multiplies: bool
    rectifies: bool
    pooling: int
    pattern: Segments

    def _arguments(self) -> tuple[Any, ...]:
        return self.x, self.edge, self.multiplies, self.rectifies, self.pooling


@operator("aggregate", results=2)
class Aggregate(_Messages):
    """Also returns the entries that won a maximum or minimum, or else no rows."""

    operands = ("x", "edge")
    keeps = (1,)

    def run(self) -> tuple[Tensor, Tensor]:
        return _aggregate(*self._arguments(), *for_entry(self.pattern))

    def fake(self) -> tuple[Tensor, Tensor]:
        rows, rest = self.pattern.shape[0], self.x.shape[1:]
        winners = self.x.new_empty(rows if self._is_extreme() else 0, *rest, dtype=torch.int32)
        return self.x.new_empty(rows, *rest), winners

    def _is_extreme(self) -> bool:
        return self.pooling > Pooling.MEAN

    def _as_linear(self, winners: Tensor) -> dict[str, Any]:
        """The options that make `SegmentReduce` pool as this call did."""
        pooling = {"winners": winners} if self._is_extreme() else {"pooling": self.pooling}
        return {**pooling, "segments": self.pattern}

    def _widened(self, x: Tensor) -> Tensor:
        return x.to(accumulator_dtype(x.dtype))

    def _of_columns(self, x: Tensor) -> Tensor:
        return segment_broadcast(self._widened(x), self.pattern.nnz, self.pattern.t())

    def _factors(self) -> tuple[Tensor, Tensor]:
        return self._of_columns(self.x), self._widened(self.edge)

    def _through_activation(self, change: Tensor, node: Tensor, edge: Tensor) -> Tensor:
        if not self.rectifies:
            return change
        return torch.where((node * edge if self.multiplies else node + edge) <= 0, 0, change)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        if is_last_derivative():
            winners = saved.results[0] if self._is_extreme() else None
            given: Sequence[Any] = self.pattern, grad, winners, "edge" in saved.needs
            call = AggregateGradients(*self._arguments(), *given)
            return dict(zip(self.operands, call.apply()))
        node, edge = self._factors()
        options = self._as_linear(saved.results[0])
        spread = SegmentExpand(self._widened(grad), entries=self.pattern.nnz, **options).apply()
        spread = self._through_activation(spread, node, edge)
        by_node, by_edge = (spread * edge, spread * node) if self.multiplies else (spread, spread)
        by_x = segment_sum(by_node, self.pattern.t())
        return {"x": by_x.to(grad.dtype), "edge": by_edge.to(grad.dtype)}

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        node, edge = self._factors()
        terms = []
        for name, x in tangents.items():
            moved, other = (self._of_columns(x), edge) if name == "x" else (self._widened(x), node)
            terms.append(moved * other if self.multiplies else moved)
        change = self._through_activation(sum(terms[1:], terms[0]), node, edge)
        return SegmentReduce(change, **self._as_linear(kept[0])).apply().to(self.x.dtype)


# Inductor's CUDA graphs copy a pattern that they are given, and would transpose each copy anew.
@operator("aggregate_gradients", results=2, is_graph_safe=False)
class AggregateGradients(_Messages):
    """The gradients of `x` and `edge`. The second has no rows unless it is wanted."""

    grad: Tensor
    winners: Tensor | None
    wants_edge: bool

    def run(self) -> tuple[Tensor, Tensor]:
        is_mean, is_transposed = self.pooling == Pooling.MEAN, self.pattern.transposed
        pattern = for_entry(self.pattern, not (is_transposed and is_mean))
        given = self.grad, self.winners, self.wants_edge
        return _aggregate_gradients(*given, *self._arguments(), *pattern)

    def fake(self) -> tuple[Tensor, Tensor]:
        x, entries = self.x, self.pattern.nnz if self.wants_edge else 0
        return x.new_empty(x.shape), x.new_empty(entries, *x.shape[1:])

"""From one row per entry to one per segment, and back. Each is the other's derivative."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

import torch
from torch import Tensor

from paddle_ops._core.batching import fold_into_columns
from paddle_ops._core.checks import FLOATS
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops.segments.layout import Pooling, Segments
from paddle_ops.segments.plans import for_entry

_reduce, _expand = entry("segment_reduce"), entry("segment_expand")
_extreme = entry("segment_extreme")
_pad, _repeat = entry("sequence_pad"), entry("sequence_repeat")


def _only_moves(call: "SegmentReduce | SegmentExpand") -> bool:
    """Whether the segments are plain sequences, whose rows can be moved in any dtype."""
    return call.winners is None and call.segments.indices is None and call.segments.order is None


@operator("segment_reduce")
class SegmentReduce(Operator):
    """The linear poolings. With `winners`, each column counts only the entry named there."""

    x: Tensor
    _: KW_ONLY
    winners: Tensor | None = None
    pooling: int = Pooling.SUM
    fill: float = 0.0
    segments: Segments

    linear_in = (("x",),)
    constants: ClassVar = {"fill": 0.0}

    def run(self) -> Tensor:
        if self.pooling >= Pooling.FIRST and _only_moves(self):  # A padded batch of length 1.
            keep = 1 + self.pooling - Pooling.FIRST
            return _pad(self.x, None, self.segments.offsets, 1, keep, self.fill).squeeze_(1)
        return _reduce(self.x, self.winners, self.pooling, self.fill, *for_entry(self.segments))

    def fake(self) -> Tensor:
        return self.x.new_empty(self.segments.shape[0], *self.x.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        spread = SegmentExpand(
            grad,
            winners=self.winners,
            pooling=self.pooling,
            entries=saved.rows,
            segments=self.segments,
        )
        return {"x": spread.apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"x": 1, "winners": 1}, 1)


@operator("segment_expand")
class SegmentExpand(Operator):
    """Gives each entry its segment's share of `x`, plus its column's row of `added`."""

    x: Tensor
    added: Tensor | None = None
    _: KW_ONLY
    winners: Tensor | None = None
    pooling: int = Pooling.SUM
    entries: SymInt
    segments: Segments

    linear_in = (("x", "added"),)

    def run(self) -> Tensor:
        if self.x.dtype not in FLOATS and self.pooling == Pooling.SUM and _only_moves(self):
            return _repeat(self.x, self.segments.offsets, self.entries)
        segments = for_entry(self.segments)
        return _expand(self.x, self.added, self.winners, self.pooling, self.entries, *segments)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.entries, *self.x.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        found = {}
        if "x" in saved.needs:
            found["x"] = SegmentReduce(
                grad, winners=self.winners, pooling=self.pooling, segments=self.segments
            ).apply()
        if "added" in saved.needs:
            found["added"] = segment_sum(grad, self.segments.t())
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"x": 1, "added": 1, "winners": 1}, 1)


@operator("segment_extreme", results=2)
class SegmentExtreme(Operator):
    """Each segment's maximum or minimum, and the first row that has it."""

    x: Tensor
    offsets: Tensor
    minimum: bool
    fill: float

    linear_in = (("x",),)
    keeps = (1,)

    def run(self) -> tuple[Tensor, Tensor]:
        return _extreme(self.x, self.offsets, self.minimum, self.fill)

    def fake(self) -> tuple[Tensor, Tensor]:
        shape = (self.offsets.shape[0] - 1, *self.x.shape[1:])
        return self.x.new_empty(shape), self.x.new_empty(shape, dtype=torch.int32)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        (winners,), segments = saved.results, Segments(self.offsets)
        spread = SegmentExpand(grad, winners=winners, entries=saved.rows, segments=segments)
        return {"x": spread.apply()}

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        segments = Segments(self.offsets)
        return SegmentReduce(tangents["x"], winners=kept[0], segments=segments).apply()

    def fold(self, samples: Samples) -> tuple[Tensor, Tensor] | None:
        return fold_into_columns(self, samples, {"x": 1}, 1)


def segment_sum(x: Tensor, segments: Segments) -> Tensor:
    return SegmentReduce(x, segments=segments).apply()


def segment_broadcast(x: Tensor, entries: int, segments: Segments) -> Tensor:
    return SegmentExpand(x, entries=entries, segments=segments).apply()


def even_offsets(count: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(count + 1, device=device) * length


def column_sums(x: Tensor) -> Tensor:
    """`x.sum(0)`, but the same for any number of threads."""
    rows = x.shape[0]
    if isinstance(rows, int) and rows == 1:  # A traced count may depend on data.
        return x.sum(0)
    return segment_sum(x, Segments(even_offsets(1, rows, x.device))).squeeze(0)

"""From one row per entry to one per segment, and back. Each is the other's derivative."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from paddle_ops._core.function import Function, Saved
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.strides import optional_rows, row_major
from paddle_ops.segments.convert import by_rows
from paddle_ops.segments.layout import SEGMENTS, Pooling, Segments, row_count
from paddle_ops.segments.loop import segment_max_out, segment_sum_out

_expand_out = declare_kernel(
    "segment_expand_out",
    "Tensor(a!) out, Tensor source, Tensor offsets, Tensor? order, Tensor? winners, int pooling, "
    "Tensor? added, Tensor? indices",
)


class SegmentReduce(Function):
    """The linear poolings. With `winners`, each column counts only the entry named there."""

    schema = (
        f"segment_reduce(Tensor x, Tensor? winners, int pooling, float fill, {SEGMENTS}) -> Tensor"
    )
    linear_in = ((0,),)
    constants: ClassVar = {3: 0.0}

    @staticmethod
    def allocate(
        x: Tensor, winners: Tensor | None, pooling: int, fill: float, *segments: Any
    ) -> Tensor:
        _, *sizes = x.shape
        return x.new_empty(row_count(*segments), *sizes)

    @staticmethod
    def compute(
        out: Tensor, x: Tensor, winners: Tensor | None, pooling: int, fill: float, *segments: Any
    ) -> None:
        offsets, _, order = by_rows(*segments)
        positions = None if winners is None else order
        rows = row_major(x), offsets, order, positions
        segment_sum_out(out, *rows, None, 1, winners, True, pooling, fill, None)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        _, winners, pooling, _, *segments = saved.args
        return (segment_expand(grad, None, winners, pooling, saved.rows, *segments),)


class SegmentExpand(Function):
    """Gives each entry its segment's share of `x`, plus its column's row of `added`."""

    schema = (
        "segment_expand(Tensor x, Tensor? added, Tensor? winners, int pooling, SymInt entries, "
        f"{SEGMENTS}) -> Tensor"
    )
    linear_in = ((0, 1),)

    @staticmethod
    def allocate(
        x: Tensor,
        added: Tensor | None,
        winners: Tensor | None,
        pooling: int,
        entries: int,
        *rest: Any,
    ) -> Tensor:
        _, *sizes = x.shape
        return x.new_empty(entries, *sizes)

    @staticmethod
    def compute(
        out: Tensor,
        x: Tensor,
        added: Tensor | None,
        winners: Tensor | None,
        pooling: int,
        entries: int,
        *segments: Any,
    ) -> None:
        offsets, indices, order = by_rows(*segments)
        columns = None if added is None else indices
        _expand_out(
            out, row_major(x), offsets, order, winners, pooling, optional_rows(added), columns
        )

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        _, _, winners, pooling, _, *segments = saved.args
        return (
            segment_reduce(grad, winners, pooling, 0.0, *segments) if saved.needs[0] else None,
            segment_sum(grad, Segments(*segments).t()) if saved.needs[1] else None,
        )


class SegmentExtreme(Function):
    """Each segment's maximum or minimum, and the first row that has it."""

    schema = (
        "segment_extreme(Tensor x, Tensor offsets, bool minimum, float fill) -> (Tensor, Tensor)"
    )
    linear_in = ((0,),)
    keeps_output = 1

    @staticmethod
    def allocate(x: Tensor, offsets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        shape = (offsets.shape[0] - 1, *x.shape[1:])
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)

    @staticmethod
    def compute(
        out: tuple[Tensor, Tensor], x: Tensor, offsets: Tensor, minimum: bool, fill: float
    ) -> None:
        segment_max_out(*out, row_major(x), offsets, None, None, None, 1, minimum, fill)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        segments = Segments(saved.args[1])
        return (segment_expand(grad, None, saved.kept, Pooling.SUM, saved.rows, *segments),)

    @classmethod
    def tangent(cls, args: list[Any], tangents: Sequence[Tensor | None], kept: Any) -> Tensor:
        return segment_reduce(tangents[0], kept, Pooling.SUM, 0.0, *Segments(args[1]))


segment_reduce = Operator(SegmentReduce)
segment_expand = Operator(SegmentExpand)
segment_extreme = Operator(SegmentExtreme)


def segment_sum(x: Tensor, segments: Segments) -> Tensor:
    return segment_reduce(x, None, Pooling.SUM, 0.0, *segments)


def segment_broadcast(x: Tensor, entries: int, segments: Segments) -> Tensor:
    return segment_expand(x, None, None, Pooling.SUM, entries, *segments)


def even_offsets(count: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(count + 1, device=device) * length


def column_sums(x: Tensor) -> Tensor:
    """`x.sum(0)`, but the same for any number of threads."""
    rows = x.shape[0]
    if isinstance(rows, int) and rows == 1:  # A traced count may depend on data.
        return x.sum(0)
    return segment_sum(x, Segments(even_offsets(1, rows, x.device))).squeeze(0)

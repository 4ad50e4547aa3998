"""Packed batches in stock operators."""

import torch
from torch import Tensor

from paddle_ops.segments.checked import jagged_parts
from paddle_ops.sequence.batch import Batch


def pack(x: Tensor, offsets: Tensor | None) -> Batch:
    if x.is_nested:
        return Batch(*jagged_parts("x", x), x)
    if offsets is not None:
        is_wrapped = x.dim() == 3
        return Batch(x.flatten(0, 1) if is_wrapped else x, offsets.to(x.device, torch.int64), x)
    if x.dim() < 3:
        raise ValueError(f"x has shape {list(x.shape)} and no offsets; expected [B, n, D]")
    return Batch(x.flatten(0, 1), torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1], x)


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def number_rows(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its position in that."""
    rows, ends = torch.arange(total, device=offsets.device), offsets[1:]
    ended = offsets.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)
    ids = take(ended, rows)  # The exporter fails on a slice whose end depends on data.
    return ids, rows - take(offsets, ids)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, as a plain Gather in ONNX."""
    return rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])


def with_row(rows: Tensor, fill: float = 0.0) -> Tensor:
    """One more row at the end, for indices that have nothing to read."""
    return torch.cat([rows, rows.new_full((1, *rows.shape[1:]), fill)])


def by_row(numbers: Tensor, like: Tensor) -> Tensor:
    """`numbers [n]`, shaped to broadcast against `like [n, ...]`."""
    return numbers[(..., *[None] * (like.dim() - 1))]


def sums(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    zeros = rows.new_zeros(count, *rows.shape[1:])
    return zeros.scatter_add(0, by_row(ids, rows).expand_as(rows), rows)


def maxima(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    lowest = rows.new_full((count, *rows.shape[1:]), -torch.inf)
    return lowest.scatter_reduce(0, by_row(ids, rows).expand_as(rows), rows, "amax")

"""Builds validated patterns that own their indices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paddle_ops._core.checks import (
    MAX_SIZE,
    as_int,
    check_device,
    check_integers,
    check_shape,
)
from paddle_ops.segments.checked import checked_indices, checked_offsets
from paddle_ops.segments.convert import compressed
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import own


def _sizes(shape: Sequence[int]) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape is {shape}, expected (rows, columns)")
    rows, columns = as_int("shape[0]", shape[0], 0), as_int("shape[1]", shape[1], 0)
    if rows > MAX_SIZE or columns > MAX_SIZE:
        raise ValueError(f"shape is {tuple(shape)}, but the limit of each size is {MAX_SIZE}")
    return rows, columns


def _index_tensor(name: str, indices: Tensor | Sequence[int]) -> Tensor:
    if not isinstance(indices, Tensor):
        indices = torch.as_tensor(indices, dtype=None if len(indices) else torch.int64)
    check_integers(name, indices)
    return indices


def compressed_pattern(
    indptr: Tensor, indices: Tensor, shape: Sequence[int], by_columns: bool
) -> Segments:
    major, minor = _sizes(shape)[:: -1 if by_columns else 1]
    indptr, indices = _index_tensor("indptr", indptr), _index_tensor("indices", indices)
    check_shape("indptr", indptr, (major + 1,))
    check_device("indptr", indptr, indices.device)
    offsets = checked_offsets(indptr, indices.shape[0], "indptr")
    indices = checked_indices(indices, minor, "indices")
    return own(Segments(offsets, indices, None, minor, by_columns))


def coordinate_pattern(rows: Tensor, cols: Tensor, shape: Sequence[int]) -> Segments:
    height, width = _sizes(shape)
    rows, cols = _index_tensor("rows", rows), _index_tensor("cols", cols)
    check_shape("cols", cols, rows.shape)
    check_device("cols", cols, rows.device)
    rows = checked_indices(rows, height, "rows")
    cols = checked_indices(cols, width, "cols")
    return own(compressed(rows, cols, (height, width)))


def checked_order(order: Tensor, count: int) -> Tensor:
    """An int32 copy of a stored order, which must name every entry once."""
    check_integers("order", order)
    check_shape("order", order, (count,))
    order = checked_indices(order, count, "order")
    if not order.is_meta and not torch.bincount(order, minlength=count).all():
        raise ValueError("order repeats an entry, expected a permutation")
    return order

"""Builds validated patterns that own their indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import (
    MAX_SIZE,
    as_int,
    check_device,
    check_integers,
    check_shape,
)
from paddle_ops._core.torch_private import is_fake
from paddle_ops.segments.checked import checked_indices, checked_offsets
from paddle_ops.segments.convert import Coordinates, compressed
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import own
from paddle_ops.sparse.arrays import index_tensor


def checked_shape(shape: Any) -> tuple[int, int]:
    shape = shape.tolist() if hasattr(shape, "tolist") else shape
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape is {shape}, expected (rows, columns)")
    rows, columns = as_int("shape[0]", shape[0], 0), as_int("shape[1]", shape[1], 0)
    if rows > MAX_SIZE or columns > MAX_SIZE:
        raise ValueError(f"shape is {tuple(shape)}, but the limit of each size is {MAX_SIZE}")
    return rows, columns


def compressed_pattern(
    indptr: Tensor, indices: Tensor, shape: Sequence[int], by_columns: bool
) -> Segments:
    major, minor = checked_shape(shape)[:: -1 if by_columns else 1]
    indptr, indices = index_tensor("indptr", indptr), index_tensor("indices", indices)
    check_shape("indptr", indptr, (major + 1,))
    check_device("indptr", indptr, indices.device)
    offsets = checked_offsets(indptr, indices.shape[0], "indptr")
    indices = checked_indices(indices, minor, "indices")
    return own(Segments(offsets, indices, None, minor, by_columns))


def coordinate_pattern(
    rows: Tensor, cols: Tensor, shape: Sequence[int], names: tuple[str, str] = ("rows", "cols")
) -> Segments:
    height, width = checked_shape(shape)
    rows, cols = index_tensor(names[0], rows), index_tensor(names[1], cols)
    check_shape(names[1], cols, rows.shape)
    check_device(names[1], cols, rows.device)
    rows = checked_indices(rows, height, names[0])
    cols = checked_indices(cols, width, names[1])
    return own(compressed(rows, cols, (height, width)))


def checked_order(order: Tensor, count: int) -> Tensor:
    """An int32 copy of a stored order, which must name every entry once."""
    check_integers("order", order)
    check_shape("order", order, (count,))
    order = checked_indices(order, count, "order")
    if not order.is_meta and not torch.bincount(order, minlength=count).all():
        raise ValueError("order repeats an entry, expected a permutation")
    return order


def by_rows(pattern: Segments) -> Segments:
    """The same entries, stored row by row. A new pattern has no plan."""
    if not pattern.transposed:
        return pattern
    rows, columns = Coordinates(pattern).apply()
    return compressed(rows, columns, pattern.shape)


def unknown_count(like: Tensor) -> Any:
    """For a fake kernel: a number of entries that only the data can tell."""
    if not is_fake(like):
        raise NotImplementedError(
            "the number of entries depends on the data, which meta tensors do not have"
        )
    return torch.library.get_ctx().new_dynamic_size()


def offsets_of_sorted(cells: Tensor, height: int, width: int = 1) -> Tensor:
    """Where each row starts among sorted int64 positions in a flattened matrix."""
    starts = torch.arange(height + 1, device=cells.device) * width
    return torch.searchsorted(cells.contiguous(), starts)

"""The row-sparse gradient of a product's dense operand."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paddle_ops._core.autocast import cast_all
from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.torch_private import is_batched, is_fake
from paddle_ops.rows.sparse_sums import accumulable, as_sparse
from paddle_ops.segments.convert import Coordinates, RowLengths
from paddle_ops.segments.group import GroupRows
from paddle_ops.segments.layout import Pooling, Segments

if TYPE_CHECKING:
    from paddle_ops.sparse.products import Spmm


def row_sparse_gradient(product: Spmm, grad: Tensor) -> Tensor:
    """`pattern.T @ grad` as a sparse tensor, with a row per distinct column, never per entry."""
    if grad.is_meta or is_fake(grad) or is_batched(grad):
        raise NotImplementedError(
            "the size of a sparse gradient depends on the data, so it cannot be batched, traced or "
            "computed on meta tensors; use sparse=False"
        )
    pattern, dtype = product.pattern, grad.dtype
    values = product.values
    # In half precision a mean's shares could underflow, and in float16 a sum could overflow.
    if dtype == torch.float16 or product.pooling == Pooling.MEAN:
        values, grad = cast_all(accumulator_dtype(dtype), values, grad)
    if product.pooling == Pooling.MEAN:
        lengths = RowLengths(pattern).apply().clamp(min=1)
        grad = grad / lengths.view(-1, *[1] * (grad.dim() - 1))
    rows, columns = Coordinates(pattern).apply()
    # Where nothing is looked up by position, the sort can carry the rows instead.
    labels = rows if values is None and product.winners is None else None
    distinct, offsets, order = GroupRows(columns, pattern.minor + 1, labels).apply()
    if int(pattern.offsets[-1]) < pattern.nnz:  # Slack has the column after the last.
        distinct, offsets = distinct[:-1], offsets[:-1]
    rows, order = (rows.index_select(0, order), order) if labels is None else (order, None)
    touched = Segments(offsets, rows, order, grad.shape[0])
    sums = type(product)(values, grad, winners=product.winners, by_row=False, pattern=touched)
    shape = pattern.minor, *grad.shape[1:]
    return accumulable(as_sparse(distinct[None], sums.apply(), shape, dtype, pattern.nnz))

"""Chooses and calls the kernels of sparse products, for checked tensors that hold real data."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from paddle_ops._core.library import declare_kernel
from paddle_ops._core.strides import optional_array, row_major
from paddle_ops.segments.convert import by_rows
from paddle_ops.segments.layout import Pooling, Segments
from paddle_ops.segments.loop import segment_dot_out, segment_sum_out

_FUSED_ROW_BYTES = 256
_SCATTERED_ROW_ENTRIES = 8

_scatter_column_out = declare_kernel(
    "scatter_column_out",
    "Tensor(a!) out, Tensor(b!)? dots, Tensor? held, Tensor source, Tensor offsets, "
    "Tensor indices, Tensor? weights, bool? accumulate",
)


def gather(values: Tensor | None, dense: Tensor, pattern: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments with which the segment loop computes `pattern @ dense`."""
    heads = dense.shape[1] if dense.dim() == 3 else 1
    return row_major(dense), *by_rows(*pattern), optional_array(values), heads


def _scatters(dense: Tensor, pattern: Sequence[Any]) -> bool:
    """Whether to multiply a single column by a transpose without forming that.

    The shorter the transpose's rows are, the fewer threads this route can use.
    """
    _, indices, order, rows, flipped = pattern
    if not flipped or order is not None or not dense.is_cpu:
        return False
    return dense.shape[1:] == (1,) and indices.shape[0] >= _SCATTERED_ROW_ENTRIES * rows


def multiply_into(
    out: Tensor,
    values: Tensor | None,
    dense: Tensor,
    winners: Tensor | None,
    by_row: bool,
    pooling: int,
    _: bool,
    *pattern: Any,
    accumulate: bool | None = None,
) -> None:
    if pooling == Pooling.SUM and winners is None and _scatters(dense, pattern):
        weights = optional_array(values)
        _scatter_column_out(out, None, None, dense, *pattern[:2], weights, accumulate)
        return
    segment_sum_out(out, *gather(values, dense, pattern), winners, by_row, pooling, 0.0, accumulate)


def sample_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    winners: Tensor | None,
    by_row: bool,
    *pattern: Any,
    accumulate: bool | None = None,
) -> None:
    offsets, indices, order, _, flipped = pattern
    if flipped:  # Swapping the operands does as well as transposing the pattern.
        a, b, by_row = b, a, not by_row
    heads = b.shape[1] if b.dim() == 3 else 1
    rows = row_major(a), row_major(b)
    segment_dot_out(
        out, None, *rows, offsets, indices, order, None, heads, winners, by_row, accumulate
    )


def both_gradients(
    values: Tensor, dense: Tensor, grad: Tensor, pattern: Segments
) -> tuple[Tensor, Tensor]:
    """The gradients of `values` and `dense` in `pattern @ dense`, from one pass where that pays.

    A pass over the transpose has to scatter the gradient of values, into cache lines that threads
    share. That costs more than rereading narrow rows.
    """
    by_values, by_dense = values.new_empty(*values.shape), dense.new_empty(*dense.shape)
    flipped = pattern.t()
    if _scatters(grad, flipped):
        _scatter_column_out(
            by_dense, by_values, dense.contiguous(), grad, *pattern[:2], values.contiguous(), None
        )
        return by_values, by_dense
    transpose = gather(values, grad, flipped)
    if dense.is_cpu and dense.shape[-1] * dense.element_size() >= _FUSED_ROW_BYTES:
        segment_dot_out(by_values, by_dense, row_major(dense), *transpose, None, True, None)
    else:
        # In this order, each pass finds an operand of the one before in the cache.
        segment_sum_out(by_dense, *transpose, None, True, Pooling.SUM, 0.0, None)
        sample_into(by_values, transpose[0], dense, None, True, *pattern)
    return by_values, by_dense

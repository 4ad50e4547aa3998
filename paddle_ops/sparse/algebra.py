"""What the methods of SparseMatrix compute, on a pattern and its values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from paddle_ops._core.checks import MAX_SIZE, accumulator_dtype, check_device
from paddle_ops._core.operator import Operator, operator
from paddle_ops.segments.checked import checked_indices
from paddle_ops.segments.convert import Coordinates, compressed, without_empty_rows
from paddle_ops.segments.group import GroupRows
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import own
from paddle_ops.segments.reduce import segment_broadcast, segment_sum
from paddle_ops.sparse.pattern import by_rows, checked_shape, offsets_of_sorted, unknown_count
from paddle_ops.sparse.products import Sddmm, Spmm
from paddle_ops.sparse.scatter import pool_groups

Parts = tuple[Segments, Tensor | None]


def _check_entries(count: int) -> None:
    if statically_known_true(count > MAX_SIZE):
        raise ValueError(f"the result has {count} entries, but the limit is {MAX_SIZE}")


def _owned(rows: Tensor, columns: Tensor, shape: tuple[int, int], by_columns: bool) -> Segments:
    """Results are stored like their operand, since only its other size may be huge."""
    if by_columns:
        return own(compressed(columns, rows, (shape[1], shape[0]))).t()
    return own(compressed(rows, columns, shape))


def joined_values(parts: Sequence[Parts]) -> Tensor | None:
    """The values of all parts in a row. Those without any count as ones."""
    given = [values for _, values in parts if values is not None]
    for pattern, _ in parts:
        check_device("a matrix", pattern.offsets, parts[0][0].offsets.device)
    _check_entries(sum(pattern.nnz for pattern, _ in parts))
    if not given:
        return None
    like = given[0]
    for values in given:
        if values.dtype != like.dtype:
            raise TypeError(f"the matrices' dtypes differ: {like.dtype} and {values.dtype}")
        if values.shape[1:] != like.shape[1:]:
            raise ValueError(
                f"the head counts differ: the values have shapes {list(like.shape)} "
                f"and {list(values.shape)}"
            )
    return torch.cat([like.new_ones(p.nnz, *like.shape[1:]) if v is None else v for p, v in parts])


def block_diagonal(parts: Sequence[Parts]) -> Parts:
    shape = checked_shape([sum(pattern.shape[dim] for pattern, _ in parts) for dim in (0, 1)])
    values, rows, columns, top, left = joined_values(parts), [], [], 0, 0
    for pattern, _ in parts:
        i, j = Coordinates(pattern).apply()
        rows.append(i + top)
        columns.append(j + left)
        top, left = top + pattern.shape[0], left + pattern.shape[1]
    return _owned(torch.cat(rows), torch.cat(columns), shape, False), values


def merged(patterns: Sequence[Segments], values: Tensor | None, reduce: str) -> Parts:
    """The entries of patterns of one shape, sorted by row and column, with repeats combined."""
    height, width = patterns[0].shape
    coordinates = [Coordinates(pattern).apply() for pattern in patterns]
    cells = torch.cat([rows.long() * width + columns for rows, columns in coordinates])
    cells, offsets, order = GroupRows(cells, height * width).apply()
    indices = (cells % torch.sym_max(width, 1)).int()
    pattern = own(Segments(offsets_of_sorted(cells, height, width), indices, None, width))
    if values is not None:
        return pattern, pool_groups(values, offsets, order, reduce)
    return pattern, offsets.diff().to(torch.get_default_dtype()) if reduce == "sum" else None


def with_self_loops(pattern: Segments, values: Tensor | None, fill: float) -> Parts:
    rows, columns = Coordinates(pattern).apply()
    count = torch.sym_min(*pattern.shape)
    looped = torch.where(rows == columns, rows, count).long()
    is_missing = torch.ones(count + 1, dtype=torch.bool, device=rows.device)
    added = is_missing.index_fill(0, looped, False)[:count].nonzero()[:, 0].int()
    _check_entries(pattern.nnz + added.shape[0])
    if values is None and fill != 1:
        values = torch.ones(pattern.nnz, device=rows.device)
    if values is not None:
        values = torch.cat([values, values.new_full((added.shape[0], *values.shape[1:]), fill)])
    rows, columns = torch.cat([rows, added]), torch.cat([columns, added])
    return _owned(rows, columns, pattern.shape, pattern.transposed), values


def normalized(pattern: Segments, values: Tensor, is_symmetric: bool = True) -> Tensor:
    """The values over their row's sum, or over the roots of the sums of rows i and j."""
    wide = values.to(accumulator_dtype(values.dtype))
    if is_symmetric:
        ones = wide.new_ones(pattern.shape[1], *wide.shape[1:], 1)
        sums = Spmm(wide, ones, pattern=pattern).apply()
    else:  # Then nothing needs to grow with the number of columns.
        pattern = without_empty_rows(pattern)
        sums = segment_sum(wide, pattern)
    # Masked before the division too, which would give an empty row's gradient a NaN.
    is_zero = sums == 0
    scale = sums.masked_fill(is_zero, 1).pow(-0.5 if is_symmetric else -1)
    scale = scale.masked_fill(is_zero, 0)
    if is_symmetric:
        factors = Sddmm(scale, scale, pattern=pattern).apply()
    else:
        factors = segment_broadcast(scale, pattern.nnz, pattern)
    return (wide * factors).to(values.dtype)


def masked(pattern: Segments, values: Tensor | None, keep: Tensor) -> Parts:
    kept = keep.nonzero()[:, 0]
    rows, columns = (x.index_select(0, kept) for x in Coordinates(pattern).apply())
    values = None if values is None else values.index_select(0, kept)
    return _owned(rows, columns, pattern.shape, pattern.transposed), values


@operator("select_rows", results=3, is_graph_safe=False)
class SelectRows(Operator):
    """The offsets and indices of the rows `index`, and where their entries stood in the values."""

    index: Tensor
    pattern: Segments

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        index = checked_indices(self.index, self.pattern.shape[0], "index")
        listed: Any = by_rows(self.pattern)
        starts = listed.offsets.index_select(0, index)
        lengths = listed.offsets[1:].index_select(0, index) - starts
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        count, falls = torch.stack([offsets[-1], (lengths < 0).sum()]).tolist()
        if falls:
            raise ValueError("the pattern's offsets fall, expected them to rise")
        _check_entries(count)
        entries = (starts - offsets[:-1]).repeat_interleave(lengths, output_size=count)
        entries += torch.arange(count, device=index.device)
        places = entries.int() if listed.order is None else listed.order.index_select(0, entries)
        return offsets, listed.indices.index_select(0, entries), places

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        offsets = self.pattern.offsets.new_empty(self.index.shape[0] + 1)
        indices = offsets.new_empty(unknown_count(offsets), dtype=torch.int32)
        return offsets, indices, torch.empty_like(indices)


def selected_rows(pattern: Segments, values: Tensor | None, index: Tensor) -> Parts:
    check_device("index", index, pattern.offsets.device)
    offsets, indices, places = SelectRows(index, pattern).apply()
    result = own(Segments(offsets, indices, None, pattern.shape[1]))
    if values is None:
        return result, None
    # A product, since torch's gradient of a repeated index is not deterministic on CUDA.
    steps = torch.arange(places.shape[0] + 1, device=index.device)
    picks = Segments(steps, places, None, pattern.nnz)
    return result, Spmm(None, values.unsqueeze(-1), pattern=picks).apply().squeeze(-1)

"""Converts patterns between coordinates and segments."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from paddle_ops._core.library import entry
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import as_stored, for_entry

_coordinates, _compress = entry("coordinates"), entry("compress")
_row_lengths = entry("row_lengths")


@operator("coordinates", results=2)
class Coordinates(Operator):
    """The int32 row and column of each entry, in the caller's order."""

    pattern: Segments

    def run(self) -> tuple[Tensor, Tensor]:
        return _coordinates(*as_stored(self.pattern))

    def fake(self) -> tuple[Tensor, Tensor]:
        rows = self.pattern.offsets.new_empty(self.pattern.nnz, dtype=torch.int32)
        return rows, torch.empty_like(rows)


@operator("compress", results=3)
class Compress(Operator):
    """The offsets, indices and order of int32 coordinates, sorted stably by row."""

    rows: Tensor
    columns: Tensor
    height: SymInt

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        return _compress(self.rows, self.columns, self.height)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        offsets = self.rows.new_empty((self.height + 1,), dtype=torch.int64)
        return offsets, self.rows.new_empty(self.rows.shape), self.rows.new_empty(self.rows.shape)


@operator("row_lengths")
class RowLengths(Operator):
    """The number of entries in each row."""

    pattern: Segments

    def run(self) -> Tensor:
        return _row_lengths(*for_entry(self.pattern))

    def fake(self) -> Tensor:
        return self.pattern.offsets.new_empty(self.pattern.shape[0])


def compressed(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Segments:
    """The pattern of checked int32 coordinates. It has no plan yet."""
    offsets, indices, order = Compress(rows, columns, shape[0]).apply()
    return Segments(offsets, indices, order, shape[1])


def without_empty_rows(pattern: Segments) -> Segments:
    """Renumbers the rows of a transpose that has far more of them than entries."""
    many = 1 << 20
    if not (pattern.transposed and statically_known_true(pattern.minor > many)):
        return pattern
    if not statically_known_true(pattern.minor > 4 * pattern.nnz):
        return pattern
    indices: Any = pattern.indices
    ranks = torch.searchsorted(indices.sort().values, indices, out_int32=True)
    return pattern._replace(indices=ranks, minor=pattern.nnz)

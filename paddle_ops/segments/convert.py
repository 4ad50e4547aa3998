"""Converts patterns between coordinates and segments, and remembers their transposes."""

import weakref
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.function import Function
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.reuse import Store
from paddle_ops.segments.layout import SEGMENTS, Segments, row_count

_coordinates_out = declare_kernel(
    "coordinates_out",
    "Tensor(a!) major, Tensor(b!) minor, Tensor offsets, Tensor indices, Tensor? order, int limit",
)
_compress_out = declare_kernel(
    "compress_out",
    "Tensor(a!) offsets, Tensor(b!) indices, Tensor(c!) order, Tensor major, Tensor minor",
)


class Coordinates(Function):
    """The int32 row and column of each entry, in the caller's order."""

    schema = f"coordinates({SEGMENTS}) -> (Tensor, Tensor)"

    @staticmethod
    def allocate(offsets: Tensor, indices: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        return indices.new_empty(*indices.shape), indices.new_empty(*indices.shape)

    @staticmethod
    def compute(out: tuple[Tensor, Tensor], *pattern: Any) -> None:
        *stored, transposed = pattern
        _coordinates_out(*(out[::-1] if transposed else out), *stored)


class Compress(Function):
    """The offsets, indices and order of int32 coordinates, sorted stably by row."""

    schema = "compress(Tensor rows, Tensor columns, SymInt height) -> (Tensor, Tensor, Tensor)"

    @staticmethod
    def allocate(rows: Tensor, columns: Tensor, height: int) -> tuple[Tensor, Tensor, Tensor]:
        offsets = rows.new_empty((height + 1,), dtype=torch.int64)
        return offsets, rows.new_empty(*rows.shape), rows.new_empty(*rows.shape)

    @staticmethod
    def compute(out: tuple[Tensor, ...], rows: Tensor, columns: Tensor, height: int) -> None:
        _compress_out(*out, rows, columns)


coordinates = Operator(Coordinates)
compress = Operator(Compress)

ByRows = tuple[Tensor, Tensor | None, Tensor | None]
_transposes: Store[tuple[tuple[int, ...], ByRows, list[Any]]] = Store()


def version_of(x: Tensor | None) -> int:
    """The writes into `x` that torch has counted."""
    return 0 if x is None or x.is_inference() else x._version


def by_rows(
    offsets: Tensor, indices: Tensor | None, order: Tensor | None, minor: int, transposed: bool
) -> ByRows:
    """Offsets, indices and order with one segment per row. For use inside kernels only.

    A transpose lives as long as the pattern's tensors, and is rebuilt if torch counts a change to
    them. It is kept here because a cache on the pattern would be pickled, and would capture tensors
    of whichever transform first needed it.
    """
    if not transposed:
        return offsets, indices, order
    key = id(offsets), id(indices), id(order), minor
    versions = version_of(offsets), version_of(indices), version_of(order)

    def build() -> tuple[tuple[int, ...], ByRows, list[Any]]:
        rows, columns = Coordinates.run(*Segments(offsets, indices, order, minor, True))
        tensors = [x for x in (offsets, indices, order) if x is not None]
        watchers = [weakref.ref(x, lambda _: _transposes.discard(key)) for x in tensors]
        return versions, Compress.run(rows, columns, minor), watchers

    built_from, plan, _ = _transposes.get(key, offsets, build)
    if built_from != versions:
        _transposes.discard(key)
        plan = _transposes.get(key, offsets, build)[1]
    return plan


class RowLengths(Function):
    """The number of entries in each row."""

    schema = f"row_lengths({SEGMENTS}) -> Tensor"

    @staticmethod
    def allocate(*pattern: Any) -> Tensor:
        return pattern[0].new_empty(row_count(*pattern))

    @staticmethod
    def compute(out: Tensor, *pattern: Any) -> None:
        torch.diff(by_rows(*pattern)[0], out=out)


row_lengths = Operator(RowLengths)

"""Converts between offsets and a number for each row: its sequence's, or its position in that."""

import torch
from torch import Tensor

from paddle_ops._core.checks import as_int, check_integers
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops.segments.checked import check_offsets_form, checked_offsets
from paddle_ops.sequence.lengths import read_size, refuse_entries

_number_rows = entry("number_rows")


@operator("number_rows")
class NumberRows(Operator):
    offsets: Tensor
    total: SymInt
    by_position: bool

    def run(self) -> Tensor:
        return _number_rows(self.offsets, self.total, self.by_position)

    def fake(self) -> Tensor:
        return self.offsets.new_empty((self.total,))


def _first_of_each(ids: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ids, torch.arange(count + 1, device=ids.device))


@operator("ids_to_offsets", is_graph_safe=False)
class OffsetsOfIds(Operator):
    ids: Tensor
    count: SymInt
    waits: bool

    def run(self) -> Tensor:
        ids = self.ids.long().contiguous()
        falls = ids.diff(prepend=ids[:1]) < 0
        expected = "at least the entry before it, since each sequence's rows must be adjacent"
        refuse_entries("ids", ids, falls & (ids >= 0), expected, self.waits)
        is_outside, expected = (ids < 0) | (ids >= self.count), f"a value in [0, {self.count})"
        refuse_entries("ids", ids, is_outside, expected, self.waits, IndexError)
        return _first_of_each(ids, self.count)

    def fake(self) -> Tensor:
        return self.ids.new_empty((self.count + 1,), dtype=torch.int64)


@operator("positions_to_offsets", is_graph_safe=False)
class OffsetsOfPositions(Operator):
    """`count` is the number of zeros."""

    positions: Tensor
    count: SymInt

    def run(self) -> Tensor:
        positions = self.positions
        starts = positions == 0
        continues = positions.diff(prepend=positions[..., :1]) == 1
        expected = "0, where a sequence starts, or one more than the entry before it"
        refuse_entries("position_ids", positions, ~(starts | continues), expected, waits=True)
        return _first_of_each(starts.flatten().cumsum(0) - 1, self.count)

    def fake(self) -> Tensor:
        return self.positions.new_empty((self.count + 1,), dtype=torch.int64)


def ids_to_offsets(ids: Tensor, *, count: int | None = None) -> Tensor:
    """Turns each row's sequence number into int64 offsets `[count + 1]`.

    Args:
        ids: `[T]` or `[1, T]`, sorted, such as `seq_idx` or torch_geometric's `batch`.
        count: B, by default the last id plus one. Passing it spares CUDA a host sync, and keeps
            empty sequences at the end.

    >>> ids_to_offsets(torch.tensor([0, 0, 2]), count=4)
    tensor([0, 2, 2, 3, 3])
    """
    check_integers("ids", ids, (1, 2))
    if ids.dim() == 2 and ids.shape[0] != 1:
        raise ValueError(f"ids has shape {list(ids.shape)}, expected [T] or [1, T]")
    ids = ids.flatten()
    if count is not None:
        return OffsetsOfIds(ids, as_int("count", count, 0), False).apply()
    largest = torch.cat([ids.new_full((1,), -1), ids]).max()
    return OffsetsOfIds(ids, read_size("count", largest.long() + 1), True).apply()


def positions_to_offsets(position_ids: Tensor) -> Tensor:
    """Turns positions that restart at 0 in each sequence into int64 offsets `[B + 1]`.

    Args:
        position_ids: `[T]`, or `[N, T]` for a batch whose N rows are laid end to end.

    >>> positions_to_offsets(torch.tensor([[0, 1, 0, 0, 1, 2]]))
    tensor([0, 2, 3, 6])
    """
    check_integers("position_ids", position_ids, (1, 2))
    if position_ids.is_meta:
        raise NotImplementedError("meta tensors hold no data to find the number of sequences from")
    return OffsetsOfPositions(position_ids, read_size("count", (position_ids == 0).sum())).apply()


def _numbered(offsets: Tensor, total: int | None, by_position: bool) -> Tensor:
    check_offsets_form(offsets)
    if total is None:
        total = read_size("total", offsets[-1])
        offsets = checked_offsets(offsets, total, "offsets")
    return NumberRows(offsets.long(), as_int("total", total, 0), by_position).apply()


def offsets_to_ids(offsets: Tensor, *, total: int | None = None) -> Tensor:
    """Each row's sequence number, as int64 `[T]`. Passing T as `total` spares CUDA a host sync.

    >>> offsets_to_ids(torch.tensor([0, 2, 2, 3]))
    tensor([0, 0, 2])
    """
    return _numbered(offsets, total, False)


def offsets_to_positions(offsets: Tensor, *, total: int | None = None) -> Tensor:
    """Each row's position in its sequence, as int64 `[T]`. `total` is as in `offsets_to_ids`.

    >>> offsets_to_positions(torch.tensor([0, 2, 2, 3]))
    tensor([0, 1, 0])
    """
    return _numbered(offsets, total, True)

"""Operators that make new sequences from the rows of others: concat, slice and select."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.batching import fold_into_columns
from paddle_ops._core.checks import as_int, check_device, check_integers, check_shape, check_tensor
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops.segments.checked import checked_offsets, offsets_for_kernels, upload
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.reduce import segment_broadcast
from paddle_ops.sequence.batch import Batch, moved, pack_any
from paddle_ops.sequence.lengths import given_or_last, refuse_entries, running_total

_take_rows = entry("take_rows")


@operator("move_rows")
class MoveRows(Operator):
    """Row i of the result is `x[index[i]]`, or, if it `scatters`, row i of x goes to `index[i]`.

    No row is named twice. The index one past the last stands for none, and unfilled rows are zero.
    """

    x: Tensor
    index: Tensor
    rows: SymInt
    scatters: bool

    linear_in = (("x",),)

    def run(self) -> Tensor:
        return _take_rows(self.x, self.index, self.rows, self.scatters)

    def fake(self) -> Tensor:
        return self.x.new_empty((self.rows, *self.x.shape[1:]))

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return {"x": MoveRows(grad, self.index, saved.rows, not self.scatters).apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"x": 1}, 1)


@operator("count_kept", is_graph_safe=False)
class CountKept(Operator):
    """How many entries of a mask are set before each one, and in all."""

    mask: Tensor
    name: str
    waits: bool

    def run(self) -> Tensor:
        if (mask := self.mask).dtype is not torch.bool:
            refuse_entries(self.name, mask, (mask != 0) & (mask != 1), "0 or 1", self.waits)
        return running_total(mask.flatten())

    def fake(self) -> Tensor:
        return self.mask.new_empty((self.mask.numel() + 1,), dtype=torch.int64)


@operator("slice_offsets", is_graph_safe=False)
class SliceOffsets(Operator):
    """The offsets of slices that must lie inside their sequences."""

    offsets: Tensor
    start: Tensor
    length: Tensor
    waits: bool

    def run(self) -> Tensor:
        start, length, room = self.start, self.length, self.offsets.diff()
        expected = "a value from 0 to the length of its sequence"
        refuse_entries("start", start, (start < 0) | (start > room), expected, self.waits)
        expected = "a value from 0 to the rows of its sequence from `start` on"
        refuse_entries(
            "length", length, (length < 0) | (length > room - start), expected, self.waits
        )
        return running_total(length)

    def fake(self) -> Tensor:
        return self.offsets.new_empty(self.offsets.shape)


def _move(x: Tensor, index: Tensor, rows: int, scatters: bool) -> Tensor:
    return moved(x, lambda real: MoveRows(real, index, rows, scatters).apply())


def _on_device(name: str, x: Tensor, device: torch.device) -> Tensor:
    if x.is_cpu and device.type != "cpu":
        return upload(name, x.clone(), device)
    check_device(name, x, device)
    return x


def _shifted_rows(offsets: Tensor, total: int, starts: Tensor) -> Tensor:
    """Numbers the rows of sequence i from `starts[i]` on."""
    shifts = segment_broadcast(starts - offsets[:-1], total, Segments(offsets))
    return shifts + torch.arange(total, device=offsets.device)


def _checked_beside(batch: Batch, given: Tensor | None, others: list[Any], waits: bool) -> Tensor:
    """Valid offsets, on the CPU if they and the other tensors came from there, to spare a sync."""
    stays = given is not None and all(x.is_cpu for x in (given, *others) if isinstance(x, Tensor))
    offsets: Any = given if stays else batch.offsets
    return checked_offsets(offsets, batch.rows.shape[0], "offsets", waits)


def select_rows(
    rows: Tensor, offsets: Tensor, name: str, mask: Tensor, total: int | None
) -> tuple[Tensor, Tensor]:
    """`offsets` are valid, and on the device of `mask`."""
    if not mask.is_cpu:
        check_device(name, mask, rows.device)
    before = CountKept(mask, name, total is None).apply()
    cut = before[offsets]
    if total is not None:
        cut = checked_offsets(cut, as_int("total", total, 0), "the selection's offsets", False)
    total = given_or_last("total", total, cut)
    places = _on_device(name, before[:-1].where(mask.flatten().bool(), total), rows.device)
    return _move(rows, places, total, True), offsets_for_kernels(cut, total, rows.device)


def sequence_select(
    x: Tensor, offsets: Tensor | None, keep: Tensor, *, total: int | None = None
) -> tuple[Tensor, Tensor]:
    """Keeps the rows for which `keep` is true.

    Args:
        x: `[T, ...]` of any dtype with `offsets [B + 1]`, or dense or jagged with `None`.
        keep: bool `[T]`, or `[B, n]` for a dense batch.
        total: the number of rows kept. Passing it spares CUDA a host sync.

    Returns:
        The packed rows and their int64 `offsets [B + 1]`, both on the device of `x`.

    >>> ids = torch.tensor([5, 0, 7, 0, 9])
    >>> sequence_select(ids, torch.tensor([0, 3, 5]), ids != 0)
    (tensor([5, 7, 9]), tensor([0, 2, 3]))
    """
    batch = pack_any(x, offsets)
    check_tensor("keep", keep, (), (torch.bool,))
    is_dense = offsets is None and not x.is_nested
    check_shape("keep", keep, x.shape[:2] if is_dense else batch.rows.shape[:1])
    valid = _checked_beside(batch, offsets, [keep], total is None)
    return select_rows(batch.rows, valid, "keep", _on_device("keep", keep, valid.device), total)


def _per_sequence(name: str, value: int | Tensor, offsets: Tensor) -> Tensor:
    shape = (offsets.shape[0] - 1,)
    if not isinstance(value, Tensor):
        return offsets.new_full(shape, as_int(name, value, 0))
    check_integers(name, value)
    check_shape(name, value, shape)
    return _on_device(name, value, offsets.device)


def sequence_slice(
    x: Tensor,
    offsets: Tensor | None,
    start: int | Tensor,
    length: int | Tensor,
    *,
    total: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Keeps `length[i]` rows of sequence i, from position `start[i]` on. They must all exist.

    Args:
        x: `[T, ...]` of any dtype with `offsets [B + 1]`, or dense or jagged with `None`.
        start, length: `[B]`, or an int for all sequences.
        total: the sum of the lengths. Passing it, or an int `length`, spares CUDA a host sync.

    Returns:
        The packed rows and their int64 `offsets [B + 1]`, both on the device of `x`.

    >>> sequence_slice(torch.arange(5), torch.tensor([0, 3, 5]), 1, torch.tensor([2, 1]))
    (tensor([1, 2, 4]), tensor([0, 2, 3]))
    """
    batch = pack_any(x, offsets)
    if total is None and not isinstance(length, Tensor):
        total = (batch.offsets.shape[0] - 1) * as_int("length", length, 0)
    waits, device = total is None, batch.rows.device
    valid = _checked_beside(batch, offsets, [start, length], waits)
    start, length = _per_sequence("start", start, valid), _per_sequence("length", length, valid)
    cut = SliceOffsets(valid, start, length, waits).apply()
    total = given_or_last("total", total, cut)
    cut = offsets_for_kernels(cut, total, device)
    index = _shifted_rows(cut, total, _on_device("start", valid[:-1] + start, device))
    return _move(batch.rows, index, total, False), cut


def sequence_concat(batches: Sequence[tuple[Tensor, Tensor] | Tensor]) -> tuple[Tensor, Tensor]:
    """Joins the first sequences of all batches, then their second sequences, and so on.

    Args:
        batches: each a pair of `x [T, ...]` and `offsets [B + 1]`, or a dense or jagged tensor.
            They share B, the dtype and the shape of a row.

    Returns:
        The packed rows and their int64 `offsets [B + 1]`, both on the device of the rows.

    >>> prompts = torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3])
    >>> answers = torch.tensor([10, 30, 40]), torch.tensor([0, 1, 3])
    >>> sequence_concat([prompts, answers])
    (tensor([ 1,  2, 10,  3, 30, 40]), tensor([0, 3, 6]))
    """
    if not isinstance(batches, tuple | list) or not batches:
        raise TypeError("batches must be a list of one or more (x, offsets) pairs or tensors")
    parts = []
    for i, given in enumerate(batches):
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        name, pair = f"batches[{i}]", given if is_pair else (given, None)
        part = pack_any(pair[0], pair[1], name)
        parts.append(part)
        rows, first = part.rows, parts[0]
        check_tensor(name, rows, (), (first.rows.dtype,))
        check_device(name, rows, first.rows.device)
        check_shape(name, rows, (rows.shape[0], *first.rows.shape[1:]))
        check_shape(f"the offsets tensor of {name}", part.offsets, first.offsets.shape)
    cuts = [checked_offsets(p.offsets, p.rows.shape[0], "offsets", waits=False) for p in parts]
    joined = sum(cuts[1:], cuts[0])
    starts, places = joined[:-1], []
    for part, cut in zip(parts, cuts):
        places.append(_shifted_rows(cut, part.rows.shape[0], starts))
        starts = starts + cut.diff()
    rows = torch.cat([part.rows for part in parts])
    return _move(rows, torch.cat(places), rows.shape[0], True), joined

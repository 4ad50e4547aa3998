"""Operators that only move rows: reverse, pad and unpad."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_match
from paddle_ops._core.batching import fold_into_columns
from paddle_ops._core.checks import (
    FLOATS,
    INTEGERS,
    as_float,
    as_int,
    check_integers,
    check_like,
    check_shape,
    check_tensor,
)
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops.segments.checked import checked_offsets, offsets_for_kernels
from paddle_ops.segments.reduce import even_offsets
from paddle_ops.sequence.batch import check_movable, moved, pack_any
from paddle_ops.sequence.lengths import OffsetsOf, given_or_last, longest_of
from paddle_ops.sequence.regroup import select_rows

_reverse, _pad, _unpad = entry("sequence_reverse"), entry("sequence_pad"), entry("sequence_unpad")


class Keep:
    """Which rows of a sequence a padded batch holds. The numbers match csrc/ops/rearrange.h."""

    ALL, FIRST, LAST = range(3)


@operator("sequence_reverse")
class Reverse(Operator):
    x: Tensor
    offsets: Tensor

    linear_in = (("x",),)

    def run(self) -> Tensor:
        return _reverse(self.x, self.offsets)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return {"x": Reverse(grad, self.offsets).apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"x": 1}, 1)


@operator("sequence_pad")
class Pad(Operator):
    """The last rows of a short sequence are preceded by the last of its rows of `earlier`."""

    x: Tensor
    offsets: Tensor
    length: SymInt
    fill: float = 0.0
    keep: int = Keep.ALL
    earlier: Tensor | None = None

    linear_in = (("x", "earlier"),)
    constants: ClassVar = {"fill": 0.0}

    def run(self) -> Tensor:
        earlier = None if self.earlier is None else self.earlier.flatten(0, 1)
        return _pad(self.x, earlier, self.offsets, self.length, self.keep, self.fill)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.offsets.shape[0] - 1, self.length, *self.x.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        found = {}
        if "x" in saved.needs:
            found["x"] = Unpad(grad, self.offsets, self.length, saved.rows, self.keep).apply()
        if "earlier" in saved.needs:  # Its rows moved forward by the length of their sequence.
            places = torch.arange(self.length, device=grad.device) - self.offsets.diff()[:, None]
            places = places.view(*places.shape, *[1] * (grad.dim() - 2)).expand(grad.shape)
            found["earlier"] = grad.gather(1, places.clamp(min=0)).where(places >= 0, 0)
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"x": 1, "earlier": 2}, 2)


@operator("sequence_unpad")
class Unpad(Operator):
    """Rows that the padded batch does not keep are zero."""

    padded: Tensor
    offsets: Tensor
    length: SymInt
    total: SymInt
    keep: int = Keep.ALL

    linear_in = (("padded",),)

    def run(self) -> Tensor:
        return _unpad(self.padded.flatten(0, 1), self.offsets, self.length, self.total, self.keep)

    def fake(self) -> Tensor:
        return self.padded.new_empty(self.total, *self.padded.shape[2:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return {"padded": Pad(grad, self.offsets, self.length, keep=self.keep).apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"padded": 2}, 1)


def as_fill(value: Any, rows: Tensor) -> float | Tensor:
    """A number to pad with: a float if the kernels can write it exactly, or else a tensor."""
    dtype = rows.dtype
    if dtype in FLOATS:
        return as_float("pad_value", value)
    if not (dtype.is_complex and isinstance(value, complex)):
        number = as_float("pad_value", value)
        if not (dtype.is_floating_point or dtype.is_complex):
            limits = (
                (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            )
            if not (limits[0] <= value <= limits[1] and value == int(value)):
                raise ValueError(f"pad_value is {value}, which {dtype} cannot hold")
            if abs(number) < 2**53:
                return number
            value = int(value)
        elif number == 0:
            return 0.0
    return torch.full((), value, dtype=dtype, device=rows.device)


def where_inside(is_inside: Tensor, rows: Tensor, fill: Tensor) -> Tensor:
    """`is_inside` has the leading dimensions of `rows`."""
    return rows.where(is_inside[(..., *[None] * (rows.dim() - is_inside.dim()))], fill)


def sequence_reverse(x: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Reverses each sequence of `x`: `[T, ...]` with offsets, `[B, n, D, ...]`, or jagged.

    >>> sequence_reverse(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3]))
    tensor([2, 1, 3])
    """
    batch = pack_any(x, offsets)
    return batch.restore(moved(batch.rows, lambda rows: Reverse(rows, batch.offsets).apply()))


def sequence_pad(
    x: Tensor,
    offsets: Tensor | None = None,
    *,
    pad_value: float | Tensor = 0.0,
    length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Lays the sequences out as a padded batch.

    Args:
        x: `[T, ...]` of any dtype with `offsets [B + 1]`, or `[B, n, D, ...]`, or jagged.
        pad_value: a number, or a tensor of one element or one row, which gets a gradient.
        length: P, at least the longest length, which is the default. Passing it spares CUDA a
            host sync.

    Returns:
        `padded [B, P, ...]` and int64 `lengths [B]`.

    >>> sequence_pad(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3]), pad_value=-1)
    (tensor([[ 1,  2],
            [ 3, -1]]), tensor([2, 1]))
    """
    batch = pack_any(x, offsets)
    rows, lengths = batch.rows, batch.offsets.diff()
    if isinstance(pad_value, Tensor):
        fill: float | Tensor = to_match(pad_value, rows)
        shape = None if pad_value.shape in ((), (1,)) else rows.shape[1:]
        check_like("pad_value", fill, rows, shape)
    else:
        fill = as_fill(pad_value, rows)
    if length is not None:
        length = as_int("length", length, 0)
    elif offsets is None and not x.is_nested:
        length = x.shape[1]
    else:
        # Checked first, since bad offsets could ask for any amount of memory.
        given = batch.offsets if offsets is None else offsets
        length = longest_of(checked_offsets(given, rows.shape[0], "offsets"))
    number = 0.0 if isinstance(fill, Tensor) else fill
    padded = moved(rows, lambda rows: Pad(rows, batch.offsets, length, number).apply())
    if isinstance(fill, Tensor):
        is_inside = torch.arange(length, device=rows.device) < lengths[:, None]
        padded = where_inside(is_inside, padded, fill)
    return padded, lengths


def sequence_unpad(
    padded: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    total: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Packs the first `lengths[i]` rows of each `padded[i]`, or else the rows that `mask` marks.

    Args:
        padded: `[B, P, ...]` of any dtype.
        lengths: `[B]`, none above P.
        mask: `[B, P]`, true or 1 at the real rows, as an `attention_mask` is.
        total: the number of real rows. Passing it, or lengths or a mask on the CPU, spares CUDA a
            host sync.

    Returns:
        `x [T, ...]` and int64 `offsets [B + 1]`, both on the device of `padded`.

    >>> sequence_unpad(torch.tensor([[1, 2], [0, 3]]), mask=torch.tensor([[1, 1], [0, 1]]))
    (tensor([1, 2, 3]), tensor([0, 2, 3]))
    """
    check_movable("padded", padded, 2)
    count, length = padded.shape[:2]
    if lengths is not None and mask is None:
        check_integers("lengths", lengths)
        check_shape("lengths", lengths, (count,))
        offsets = OffsetsOf(lengths, length, waits=total is None).apply()
        total = given_or_last("total", total, offsets)
        offsets = offsets_for_kernels(offsets, total, padded.device)
        return moved(padded, lambda rows: Unpad(rows, offsets, length, total).apply()), offsets
    if mask is None or lengths is not None:
        raise TypeError("expected either lengths or mask, and not both")
    check_tensor("mask", mask, (2,), (torch.bool, torch.uint8, torch.int8, *INTEGERS))
    check_shape("mask", mask, (count, length))
    cut = even_offsets(count, length, mask.device)
    return select_rows(padded.flatten(0, 1), cut, "mask", mask, total)

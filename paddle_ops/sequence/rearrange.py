"""Operators that only move rows: reverse, pad and unpad."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_match
from paddle_ops._core.batching import fold_into_columns
from paddle_ops._core.checks import (
    as_float,
    as_int,
    check_floats,
    check_integers,
    check_like,
    check_shape,
)
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops.segments.checked import checked_offsets, offsets_for_kernels
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.lengths import OffsetsOf, read_size

_reverse, _pad, _unpad = entry("sequence_reverse"), entry("sequence_pad"), entry("sequence_unpad")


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
    x: Tensor
    offsets: Tensor
    length: SymInt
    fill: float = 0.0

    linear_in = (("x",),)
    constants: ClassVar = {"fill": 0.0}

    def run(self) -> Tensor:
        return _pad(self.x, self.offsets, self.length, self.fill)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.offsets.shape[0] - 1, self.length, *self.x.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return {"x": Unpad(grad, self.offsets, self.length, saved.rows).apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"x": 1}, 2)


@operator("sequence_unpad")
class Unpad(Operator):
    padded: Tensor
    offsets: Tensor
    length: SymInt
    total: SymInt

    linear_in = (("padded",),)

    def run(self) -> Tensor:
        return _unpad(self.padded.flatten(0, 1), self.offsets, self.length, self.total)

    def fake(self) -> Tensor:
        return self.padded.new_empty(self.total, *self.padded.shape[2:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return {"padded": Pad(grad, self.offsets, self.length).apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"padded": 2}, 1)


def sequence_reverse(x: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Reverses each sequence of `x`: `[T, D]` or `[T]` with offsets, `[B, n, D]`, or jagged.

    >>> sequence_reverse(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 3]))
    tensor([2., 1., 3.])
    """
    batch = pack(x, offsets, scalars=True)
    return batch.restore(Reverse(batch.rows, batch.offsets).apply())


def sequence_pad(
    x: Tensor,
    offsets: Tensor | None = None,
    *,
    pad_value: float | Tensor = 0.0,
    length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Lays the sequences out as a padded batch.

    Args:
        x: `[T, D]` or `[T]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged.
        pad_value: a number, or a tensor `[1]` or `[D]`, which gets a gradient.
        length: P, at least the longest length, which is the default. Passing it spares CUDA a
            host sync.

    Returns:
        `padded [B, P, D]` and int64 `lengths [B]`.

    >>> sequence_pad(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 3]), pad_value=-1)
    (tensor([[ 1.,  2.],
            [ 3., -1.]]), tensor([2, 1]))
    """
    batch = pack(x, offsets, scalars=True)
    rows, lengths = batch.rows, batch.offsets.diff()
    if length is not None:
        length = as_int("length", length, 0)
    elif x.dim() == 3 and not x.is_nested:
        length = x.shape[1]
    else:
        # Checked first, since bad offsets could ask for any amount of memory.
        given = batch.offsets if offsets is None else offsets
        valid = checked_offsets(given, rows.shape[0], "offsets")
        length = read_size("length", valid.diff(prepend=valid[:1]).max())
    if not isinstance(pad_value, Tensor):
        return Pad(rows, batch.offsets, length, as_float("pad_value", pad_value)).apply(), lengths
    pad_value = to_match(pad_value, rows)
    check_like(
        "pad_value", pad_value, rows, None if pad_value.shape in ((), (1,)) else rows.shape[1:]
    )
    is_inside: Any = torch.arange(length, device=rows.device) < lengths[:, None]
    is_inside = is_inside if rows.dim() == 1 else is_inside[..., None]
    return Pad(rows, batch.offsets, length).apply().where(is_inside, pad_value), lengths


def sequence_unpad(
    padded: Tensor, lengths: Tensor, *, total: int | None = None
) -> tuple[Tensor, Tensor]:
    """Packs the first `lengths[i]` rows of each `padded[i]`.

    Args:
        padded: `[B, P, D]` or `[B, P]`.
        lengths: `[B]`, none above P.
        total: the sum of the lengths. Passing it, or lengths on the CPU, spares CUDA a host sync.

    Returns:
        `x [T, D]` and int64 `offsets [B + 1]`, both on the device of `padded`.

    >>> sequence_unpad(torch.tensor([[1.0, 2.0], [3.0, -1.0]]), torch.tensor([2, 1]))
    (tensor([1., 2., 3.]), tensor([0, 2, 3]))
    """
    check_floats("padded", padded, (2, 3))
    check_integers("lengths", lengths)
    check_shape("lengths", lengths, padded.shape[:1])
    offsets = OffsetsOf(lengths, padded.shape[1], waits=total is None).apply()
    total = read_size("total", offsets[-1]) if total is None else as_int("total", total, 0)
    offsets = offsets_for_kernels(offsets, total, padded.device)
    return Unpad(padded, offsets, padded.shape[1], total).apply(), offsets

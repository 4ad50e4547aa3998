"""Operators that only move rows: reverse, pad and unpad."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_match
from paddle_ops._core.checks import (
    as_float,
    as_int,
    check_floats,
    check_integers,
    check_like,
    check_shape,
)
from paddle_ops._core.function import Function, Saved
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.strides import row_major
from paddle_ops.segments.checked import checked_offsets, offsets_for_kernels
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.lengths import offsets_of, read_size

_ROWS = "Tensor(a!) out, Tensor x, Tensor offsets"
_reverse_out = declare_kernel("sequence_reverse_out", _ROWS)
_pad_out = declare_kernel("sequence_pad_out", f"{_ROWS}, int length, float fill")
_unpad_out = declare_kernel("sequence_unpad_out", f"{_ROWS}, int length")


class Reverse(Function):
    schema = "sequence_reverse(Tensor x, Tensor offsets) -> Tensor"
    linear_in = ((0,),)

    @staticmethod
    def allocate(x: Tensor, offsets: Tensor) -> Tensor:
        return x.new_empty(*x.shape)

    @staticmethod
    def compute(out: Tensor, x: Tensor, offsets: Tensor) -> None:
        _reverse_out(out, row_major(x), offsets)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        return (reverse(grad, saved.args[1]),)


class Pad(Function):
    schema = "sequence_pad(Tensor x, Tensor offsets, SymInt length, float fill) -> Tensor"
    linear_in = ((0,),)
    constants: ClassVar = {3: 0.0}

    @staticmethod
    def allocate(x: Tensor, offsets: Tensor, length: int, fill: float) -> Tensor:
        return x.new_empty(offsets.shape[0] - 1, length, *x.shape[1:])

    @staticmethod
    def compute(out: Tensor, x: Tensor, offsets: Tensor, length: int, fill: float) -> None:
        _pad_out(out.flatten(0, 1), row_major(x), offsets, length, fill)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        _, offsets, length, _ = saved.args
        return (unpad(grad, offsets, length, saved.rows),)


class Unpad(Function):
    schema = "sequence_unpad(Tensor padded, Tensor offsets, SymInt length, SymInt total) -> Tensor"
    linear_in = ((0,),)

    @staticmethod
    def allocate(padded: Tensor, offsets: Tensor, length: int, total: int) -> Tensor:
        return padded.new_empty(total, *padded.shape[2:])

    @staticmethod
    def compute(out: Tensor, padded: Tensor, offsets: Tensor, length: int, total: int) -> None:
        _unpad_out(out, row_major(padded.flatten(0, 1)), offsets, length)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        _, offsets, length, _ = saved.args
        return (pad(grad, offsets, length, 0.0),)


reverse = Operator(Reverse)
pad = Operator(Pad)
unpad = Operator(Unpad)


def sequence_reverse(x: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Reverses each sequence of `x`: `[T, D]` or `[T]` with offsets, `[B, n, D]`, or jagged.

    >>> sequence_reverse(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 3]))
    tensor([2., 1., 3.])
    """
    batch = pack(x, offsets, scalars=True)
    return batch.restore(reverse(batch.rows, batch.offsets))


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
        valid = checked_offsets(given, rows.shape[0], "offsets", True)
        length = read_size("length", valid.diff(prepend=valid[:1]).max())
    if not isinstance(pad_value, Tensor):
        return pad(rows, batch.offsets, length, as_float("pad_value", pad_value)), lengths
    pad_value = to_match(pad_value, rows)
    check_like(
        "pad_value", pad_value, rows, None if pad_value.shape in ((), (1,)) else rows.shape[1:]
    )
    is_inside: Any = torch.arange(length, device=rows.device) < lengths[:, None]
    is_inside = is_inside if rows.dim() == 1 else is_inside[..., None]
    return pad(rows, batch.offsets, length, 0.0).where(is_inside, pad_value), lengths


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
    offsets = offsets_of(lengths, padded.shape[1], total is None)
    total = read_size("total", offsets[-1]) if total is None else as_int("total", total, 0)
    offsets = offsets_for_kernels(offsets, total, padded.device)
    return unpad(padded, offsets, padded.shape[1], total), offsets

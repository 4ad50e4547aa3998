"""Accepts a batch as packed, dense or jagged, and gives results back in the same form."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from paddle_ops._core.checks import check_floats, check_like, check_tensor
from paddle_ops._core.modes import is_plain
from paddle_ops.segments.checked import check_offsets_form, jagged_parts, offsets_for_kernels
from paddle_ops.segments.reduce import even_offsets


@dataclass(slots=True)
class Batch:
    rows: Tensor  # [T, ...]
    offsets: Tensor  # int64 [B + 1], on the same device
    given: Tensor

    def restore(self, rows: Tensor) -> Tensor:
        """Gives one row per input row the form that the input had."""
        given = self.given
        if given is self.rows:
            return rows
        if given.is_nested:
            return torch.nested.nested_tensor_from_jagged(
                rows,
                given.offsets(),  # type: ignore[attr-defined]
                min_seqlen=given._maybe_min_seqlen,  # type: ignore[attr-defined]
                max_seqlen=given._maybe_max_seqlen,  # type: ignore[attr-defined]
            )
        return rows.view(*given.shape[:2], *rows.shape[1:])

    def target(self, name: str, out: Tensor, width: int) -> Tensor:
        """The dense tensor behind an `out` that must have the input's form."""
        if not self.given.is_nested:
            check_like(name, out, self.rows, (*self.given.shape[:-1], width))
            return out
        if not (
            isinstance(out, Tensor) and out.is_nested and out.shape[:2] == self.given.shape[:2]
        ):
            raise ValueError(f"{name} must be a jagged tensor that shares the input's offsets")
        check_like(name, out.values(), self.rows, (self.rows.shape[0], width))
        return out.values()


def _jagged(name: str, x: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    if offsets is not None:
        raise ValueError(f"{name} is jagged and has its own offsets, so offsets must be None")
    return jagged_parts(name, x)


def _dense(name: str, x: Tensor, is_valid: bool) -> Batch:
    if not is_valid:
        raise ValueError(
            f"{name} has shape {list(x.shape)} and no offsets; "
            "expected [T, D] with offsets, or [B, n, D], or a jagged tensor"
        )
    return Batch(x.flatten(0, 1), even_offsets(x.shape[0], x.shape[1], x.device), x)


def pack(x: Tensor, offsets: Tensor | None, name: str = "x", scalars: bool = False) -> Batch:
    """For operators that compute. With `scalars`, packed and jagged rows may be single numbers."""
    rows = x
    if isinstance(x, Tensor) and x.is_nested:
        rows, offsets = _jagged(name, x, offsets)
    check_floats(name, rows)
    if offsets is None:
        return _dense(name, x, x.dim() == 3)
    if rows.ndim != 2 and not (scalars and rows.ndim == 1):
        if rows is not x or x.ndim != 3 or x.shape[0] != 1:
            raise ValueError(
                f"{name} has shape {list(rows.shape)}, "
                "expected [T, D] or [1, T, D] to go with offsets"
            )
        rows = x.squeeze(0)
    return Batch(rows, offsets_for_kernels(offsets, rows.shape[0], rows.device), x)


def check_movable(name: str, x: Tensor, least_dims: int) -> None:
    check_tensor(name, x, (), (x.dtype,) if isinstance(x, Tensor) else ())
    if x.dim() < least_dims:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected at least {least_dims} dimensions"
        )


def _refuse_batch_dimension(name: str, x: Tensor, offsets: Tensor) -> None:
    """The kernel would refuse `[1, T, ...]` too, but blame the offsets."""
    check_offsets_form(offsets)
    is_readable = is_plain(offsets) and offsets.is_cpu
    if is_readable and x.dim() > 1 and 1 < x.shape[1] == int(offsets[-1]):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected {x.shape[1]} rows in dimension 0, since "
            f"this operator only moves rows; pass {name}[0]"
        )


def pack_any(x: Tensor, offsets: Tensor | None, name: str = "x") -> Batch:
    """For operators that only move rows, which may have any dtype and shape."""
    rows = x
    if isinstance(x, Tensor) and x.is_nested:
        rows, offsets = _jagged(name, x, offsets)
    check_movable(name, rows, 1)
    if offsets is None:  # With two dimensions, it is more likely that offsets were forgotten.
        return _dense(name, x, x.dim() >= 3)
    if is_plain(rows) and rows.shape[0] == 1:
        _refuse_batch_dimension(name, rows, offsets)
    return Batch(rows, offsets_for_kernels(offsets, rows.shape[0], rows.device), x)


def moved(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`move(x)`. Complex numbers travel as pairs of real ones, which have derivatives here."""
    if not x.is_complex():
        return move(x)
    return torch.view_as_complex(move(torch.view_as_real(x.resolve_conj())))

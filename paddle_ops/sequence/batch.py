"""Accepts a batch as packed, dense or jagged, and gives results back in the same form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paddle_ops._core.checks import check_floats, check_like
from paddle_ops.segments.checked import jagged_parts, offsets_for_kernels
from paddle_ops.segments.reduce import even_offsets


@dataclass(slots=True)
class Batch:
    rows: Tensor  # [T, D]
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


def pack(x: Tensor, offsets: Tensor | None, name: str = "x", scalars: bool = False) -> Batch:
    """With `scalars`, packed and jagged input may also have one number per row."""
    rows = x
    if isinstance(x, Tensor) and x.is_nested:
        if offsets is not None:
            raise ValueError(f"{name} is jagged and has its own offsets, so offsets must be None")
        rows, offsets = jagged_parts(name, x)
    check_floats(name, rows)
    if offsets is None:
        if x.dim() != 3:
            raise ValueError(
                f"{name} has shape {list(x.shape)} and no offsets; "
                "expected [T, D] with offsets, or [B, n, D], or a jagged tensor"
            )
        return Batch(x.flatten(0, 1), even_offsets(x.shape[0], x.shape[1], x.device), x)
    if rows.ndim != 2 and not (scalars and rows.ndim == 1):
        raise ValueError(f"{name} has shape {list(rows.shape)}, expected [T, D] to go with offsets")
    return Batch(rows, offsets_for_kernels(offsets, rows.shape[0], rows.device), x)

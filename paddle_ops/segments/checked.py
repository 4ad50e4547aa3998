"""Validated copies of indices and offsets.

With `waits`, CUDA raises as the CPU does, at the cost of a host sync; without, it asserts.
"""

import torch
from torch import Tensor

from paddle_ops._core.checks import check_device, check_entry_count, check_integers
from paddle_ops._core.function import Function
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator

_indices_out = declare_kernel(
    "checked_indices_out", "Tensor(a!) out, Tensor indices, int limit, str name, bool waits"
)
_offsets_out = declare_kernel(
    "checked_offsets_out", "Tensor(a!) out, Tensor offsets, int entries, str name, bool waits"
)


class CheckedIndices(Function):
    """A copy, int32 unless `wide`, of indices that must lie in [0, limit)."""

    schema = (
        "checked_indices(Tensor indices, SymInt limit, str name, bool waits, bool wide) -> Tensor"
    )

    @staticmethod
    def allocate(indices: Tensor, limit: int, name: str, waits: bool, wide: bool) -> Tensor:
        check_entry_count(name, indices)
        return indices.new_empty(*indices.shape, dtype=torch.int64 if wide else torch.int32)

    @staticmethod
    def compute(out: Tensor, indices: Tensor, limit: int, name: str, waits: bool, _: bool) -> None:
        _indices_out(out, indices.contiguous(), limit, name, waits)


class CheckedOffsets(Function):
    """An int64 copy of offsets that must rise from 0 to `entries`."""

    schema = "checked_offsets(Tensor offsets, SymInt entries, str name, bool waits) -> Tensor"

    @staticmethod
    def allocate(offsets: Tensor, *_: object) -> Tensor:
        return offsets.new_empty(*offsets.shape, dtype=torch.int64)

    @staticmethod
    def compute(out: Tensor, offsets: Tensor, entries: int, name: str, waits: bool) -> None:
        _offsets_out(out, offsets.long().contiguous(), entries, name, waits)


checked_indices = Operator(CheckedIndices)
checked_offsets = Operator(CheckedOffsets)


def check_offsets_form(offsets: Tensor, name: str = "offsets") -> None:
    check_integers(name, offsets)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} is empty, expected at least the leading 0")


def offsets_for_kernels(offsets: Tensor, entries: int, device: torch.device) -> Tensor:
    """Contiguous int64 offsets on `device`. Kernels check their values, unless this does."""
    check_offsets_form(offsets)
    if offsets.device == device:
        return (offsets if offsets.dtype == torch.int64 else offsets.long()).contiguous()
    if not offsets.is_cpu:
        check_device("offsets", offsets, device)
    return checked_offsets(offsets, entries, "offsets", True).to(device, non_blocking=True)


def jagged_parts(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    if x.layout != torch.jagged:
        raise TypeError(f"{name} is a nested tensor of layout {x.layout}, expected torch.jagged")
    if x._ragged_idx != 1 or x.lengths() is not None:  # type: ignore[attr-defined]
        raise ValueError(
            f"{name} must be ragged in dimension 1 and have no holes; call .contiguous()"
        )
    return x.values(), x.offsets()  # type: ignore[attr-defined]

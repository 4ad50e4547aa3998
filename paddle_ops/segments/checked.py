"""Validated copies of indices and offsets.

With `waits`, CUDA raises as the CPU does, at the cost of a host sync; without, it asserts.
"""

import torch
from torch import Tensor

from paddle_ops._core.checks import INTEGERS, check_device, check_entry_count, check_tensor
from paddle_ops._core.library import entry
from paddle_ops._core.modes import (
    is_plain,
)
from paddle_ops._core.operator import Operator, SymInt, operator

_checked_indices, _checked_offsets = entry("checked_indices"), entry("checked_offsets")


@operator("checked_indices", is_graph_safe=False)
class CheckedIndices(Operator):
    """A copy, int32 unless `wide`, of indices that must lie in [0, limit)."""

    indices: Tensor
    limit: SymInt
    name: str
    waits: bool = True
    wide: bool = False

    def run(self) -> Tensor:
        return _checked_indices(self.indices, self.limit, self.name, self.waits, self.wide)

    def fake(self) -> Tensor:
        check_entry_count(self.name, self.indices)
        dtype = torch.int64 if self.wide else torch.int32
        return self.indices.new_empty(self.indices.shape, dtype=dtype)


@operator("checked_offsets", is_graph_safe=False)
class CheckedOffsets(Operator):
    """An int64 copy of offsets that must rise from 0 to `entries`."""

    offsets: Tensor
    entries: SymInt
    name: str
    waits: bool = True

    def run(self) -> Tensor:
        return _checked_offsets(self.offsets.long(), self.entries, self.name, self.waits)

    def fake(self) -> Tensor:
        return self.offsets.new_empty(self.offsets.shape, dtype=torch.int64)


def checked_indices(
    indices: Tensor, limit: int, name: str, waits: bool = True, wide: bool = False
) -> Tensor:
    return CheckedIndices(indices, limit, name, waits, wide).apply()


def checked_offsets(offsets: Tensor, entries: int, name: str, waits: bool = True) -> Tensor:
    return CheckedOffsets(offsets, entries, name, waits).apply()


def upload(name: str, checked: Tensor, device: torch.device) -> Tensor:
    """Sends a fresh CPU tensor to `device`. Only a copy from pinned memory is sure not to wait."""
    if device.type == "cuda" and is_plain(checked):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{name} is on the CPU during CUDA graph capture, where a replay would not read "
                f"it again; move it to {device} first"
            )
        checked = checked.pin_memory()
    return checked.to(device, non_blocking=True)


def check_offsets_form(offsets: Tensor, name: str = "offsets") -> None:
    check_tensor(name, offsets, (1,), INTEGERS)
    if offsets.numel() == 0:
        raise ValueError(f"{name} is empty, expected at least the leading 0")


def offsets_for_kernels(offsets: Tensor, entries: int, device: torch.device) -> Tensor:
    """int64 offsets on `device`. Kernels check their values, unless this does."""
    check_offsets_form(offsets)
    if offsets.device == device:
        return offsets if offsets.dtype is torch.int64 else offsets.long()
    if not offsets.is_cpu:
        check_device("offsets", offsets, device)
    return upload("offsets", checked_offsets(offsets, entries, "offsets"), device)


def jagged_parts(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    if x.layout != torch.jagged:
        raise TypeError(f"{name} is a nested tensor of layout {x.layout}, expected torch.jagged")
    if x._ragged_idx != 1 or x.lengths() is not None:  # type: ignore[attr-defined]
        raise ValueError(
            f"{name} must be ragged in dimension 1 and have no holes; in place of "
            "torch.nested.narrow, use sequence_slice or sequence_unpad"
        )
    return x.values(), x.offsets()  # type: ignore[attr-defined]

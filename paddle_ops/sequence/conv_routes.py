"""The arithmetic of sequence_conv: a direct kernel on the CPU, library GEMMs on tiles on CUDA."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import HALVES, accumulator_dtype
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.strides import as_one_row, optional_rows, row_major
from paddle_ops.sequence.context_projection import project_out
from paddle_ops.sequence.window import WINDOW

TILE_ELEMENTS = 1 << 24  # Large enough to fill a GPU; in half precision it still fits an H100's L2.

_conv_out = declare_kernel(
    "sequence_conv_out",
    f"Tensor(a!) out, Tensor x, Tensor? padding, Tensor weight, Tensor? bias, {WINDOW}",
)
_backward_weight_out = declare_kernel(
    "sequence_conv_backward_weight_out",
    f"Tensor(a!) out, Tensor x, Tensor? padding, Tensor grad_out, {WINDOW}",
)


def uses_tiles(x: Tensor) -> bool:
    return not x.is_cpu


def _direct(
    kernel: Any, out: Tensor, operands: list[Tensor | None], window: tuple[Any, ...]
) -> None:
    """Half precision goes through float32 copies, so that it rounds once."""
    if out.dtype not in HALVES:
        kernel(out, *map(optional_rows, operands), *window)
        return
    wide = torch.empty_like(out, dtype=torch.float32)
    _direct(kernel, wide, [None if x is None else x.float() for x in operands], window)
    out.copy_(wide)


def _tiles(
    x: Tensor, padding: Tensor | None, window: tuple[Any, ...]
) -> Iterator[tuple[slice, Tensor]]:
    """The context projection of x, a range of rows at a time, always in the same buffer."""
    x, padding = row_major(x), optional_rows(padding)
    total, width = x.shape[0], window[2] * x.shape[1]
    step = max(1, TILE_ELEMENTS // max(width, 1))
    buffer = x.new_empty(min(step, total), width)
    for first in range(0, total, step):
        tile = buffer[: total - first]
        project_out(tile, x, padding, *window, first, False)
        yield slice(first, first + step), tile


def convolve(
    out: Tensor,
    x: Tensor,
    padding: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *window: Any,
) -> None:
    if not uses_tiles(x):
        _direct(_conv_out, out, [x, padding, weight, as_one_row(bias)], window)
        return
    for rows, tile in _tiles(x, padding, window):
        if bias is None:
            torch.mm(tile, weight, out=out[rows])
        else:
            torch.addmm(bias, tile, weight, out=out[rows])


def _has_widening_gemm(x: Tensor) -> bool:
    if not x.is_cuda or x.dtype not in HALVES:
        return False
    return x.dtype == torch.float16 or torch.cuda.get_device_capability(x.device) >= (8, 0)


def weight_gradient(
    out: Tensor, x: Tensor, padding: Tensor | None, grad: Tensor, *window: Any
) -> None:
    if not uses_tiles(x):
        _direct(_backward_weight_out, out, [x, padding, grad], window)
        return
    total = torch.zeros_like(out, dtype=accumulator_dtype(out.dtype))
    for rows, tile in _tiles(x, padding, window):
        if _has_widening_gemm(tile):
            total += torch.mm(
                tile.T, grad[rows], out_dtype=total.dtype, out=torch.empty_like(total)
            )
        else:
            total.addmm_(tile.T.to(total.dtype), grad[rows].to(total.dtype))
    out.copy_(total)

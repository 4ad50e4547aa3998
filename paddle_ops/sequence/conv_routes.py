"""The arithmetic of sequence_conv: a direct kernel on the CPU, library GEMMs on tiles on CUDA."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.autocast import cast_all
from paddle_ops._core.checks import HALVES, accumulator_dtype
from paddle_ops._core.library import entry
from paddle_ops.sequence.context_projection import project_into

TILE_ELEMENTS = 1 << 24  # Large enough to fill a GPU; in half precision it still fits an H100's L2.

_conv, _backward_weight = entry("sequence_conv"), entry("sequence_conv_backward_weight")


def uses_tiles(x: Tensor) -> bool:
    return not x.is_cpu


def _direct(kernel: Any, x: Tensor, others: list[Tensor | None], window: tuple[Any, ...]) -> Tensor:
    """Half precision goes through float32 copies, so that it rounds once."""
    return kernel(*cast_all(accumulator_dtype(x.dtype), x, *others), *window).to(x.dtype)


def _tiles(
    x: Tensor, padding: Tensor | None, window: tuple[Any, ...]
) -> Iterator[tuple[slice, Tensor]]:
    """The context projection of x, a range of rows at a time, always in the same buffer."""
    x = x if x.stride(1) == 1 else x.contiguous()  # Once, not for every tile.
    total, width = x.shape[0], window[2] * x.shape[1]
    step = max(1, TILE_ELEMENTS // max(width, 1))
    buffer = x.new_empty(min(step, total), width)
    for first in range(0, total, step):
        tile = buffer[: total - first]
        project_into(tile, False, x, padding, *window, first)
        yield slice(first, first + step), tile


def convolve(
    x: Tensor, padding: Tensor | None, weight: Tensor, bias: Tensor | None, *window: Any
) -> Tensor:
    if not uses_tiles(x):
        return _direct(_conv, x, [padding, weight, bias], window)
    out = x.new_empty(x.shape[0], weight.shape[1])
    for rows, tile in _tiles(x, padding, window):
        if bias is None:
            torch.mm(tile, weight, out=out[rows])
        else:
            torch.addmm(bias, tile, weight, out=out[rows])
    return out


def _has_widening_gemm(x: Tensor) -> bool:
    if not x.is_cuda or x.dtype not in HALVES:
        return False
    return x.dtype == torch.float16 or torch.cuda.get_device_capability(x.device) >= (8, 0)


def weight_gradient(x: Tensor, padding: Tensor | None, grad: Tensor, *window: Any) -> Tensor:
    if not uses_tiles(x):
        return _direct(_backward_weight, x, [padding, grad], window)
    total = x.new_zeros(window[2] * x.shape[1], grad.shape[1], dtype=accumulator_dtype(x.dtype))
    for rows, tile in _tiles(x, padding, window):
        if _has_widening_gemm(tile):
            total += torch.mm(
                tile.T, grad[rows], out_dtype=total.dtype, out=torch.empty_like(total)
            )
        else:
            total.addmm_(tile.T.to(total.dtype), grad[rows].to(total.dtype))
    return total.to(x.dtype)

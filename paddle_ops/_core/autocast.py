"""Casts operands as torch.autocast does for torch's own operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.torch_private import is_any_autocast_enabled

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def _is_cast(operand: Any) -> bool:
    return (
        isinstance(operand, Tensor)
        and operand.dtype in _ELIGIBLE
        and not operand.is_meta
        and torch.is_autocast_enabled(operand.device.type)
    )


def to_low_precision(*operands: Any) -> tuple[Any, ...]:
    """For products and convolutions. Whatever is not an eligible tensor passes through."""
    if not is_any_autocast_enabled():
        return operands
    return tuple(
        x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x for x in operands
    )


def cast_all(dtype: torch.dtype, *operands: Tensor | None) -> list[Any]:
    return [None if x is None else x.to(dtype) for x in operands]


def to_match(operand: Any, like: Tensor) -> Any:
    """For a parameter that meets activations which autocast may have lowered."""
    is_cast = operand is not None and _is_cast(operand) and _is_cast(like)
    return operand.to(like.dtype) if is_cast else operand


def to_widest(a: Tensor, b: Tensor) -> list[Tensor]:
    """For the two sides of a sum. float16 and bfloat16 meet in float32."""
    both_cast = _is_cast(a) and _is_cast(b)
    return cast_all(torch.promote_types(a.dtype, b.dtype), a, b) if both_cast else [a, b]


def promoted(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Calls `function` in the dtype that elementwise code would arrive at."""
    dtype = operands[0].dtype
    for x in operands[1:]:
        dtype = torch.promote_types(dtype, x.dtype)
    if not is_any_autocast_enabled():
        return function(*cast_all(dtype, *operands))
    with torch.autocast(operands[0].device.type, enabled=False):
        return function(*cast_all(dtype, *operands))

"""Declares the compiled kernels to torch."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from paddle_ops._core.build import WHY_NO_CUDA
from paddle_ops._core.checks import check_all_or_none_meta

LIBRARY = torch.library.Library("paddle_ops", "FRAGMENT")
_INVALID_ARGUMENT = "invalid argument: "  # As in csrc/core/errors.h.


def _refuse_cuda(*args: Any) -> NoReturn:
    raise RuntimeError(f"Got a CUDA tensor, but {WHY_NO_CUDA}")


def with_value_errors(kernel: Callable[..., None]) -> Callable[..., None]:
    """Restores the type of a kernel's ValueError, which torch 2.16 turns into a RuntimeError."""

    def call(*args: Any) -> None:
        try:
            kernel(*args)
        except (RuntimeError, ValueError) as error:
            if not str(error).startswith(_INVALID_ARGUMENT):
                raise
            raise ValueError(str(error).removeprefix(_INVALID_ARGUMENT)) from None

    return call


def declare_kernel(name: str, arguments: str) -> Callable[..., None]:
    """Defines the schema of a compiled kernel, which writes into its first arguments."""
    LIBRARY.define(f"{name}({arguments}) -> ()")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    LIBRARY.impl(name, check_all_or_none_meta, "Meta")
    if WHY_NO_CUDA:
        LIBRARY.impl(name, _refuse_cuda, "CUDA")
    return with_value_errors(getattr(torch.ops.paddle_ops, name).default._op)

"""Hands out the entries of the compiled library."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch

from paddle_ops._core.build import WHY_NO_CUDA
from paddle_ops._core.checks import check_all_or_none_meta
from paddle_ops._core.torch_private import direct_call

LIBRARY = torch.library.Library("paddle_ops", "FRAGMENT")
# csrc/core/errors.h marks these errors by their first words, since torch would lose their types.
_INVALID_ARGUMENT, _OUT_OF_MEMORY = "invalid argument: ", "out of memory: "


def _refuse_cuda(*args: Any) -> NoReturn:
    raise RuntimeError(f"Got a CUDA tensor, but {WHY_NO_CUDA}")


def _on_meta(*args: Any) -> None:
    """Operators send meta operands to their fake kernels, so only a change in place is left."""
    check_all_or_none_meta(*args)


@cache
def entry(name: str) -> Callable[..., Any]:
    """The C++ function of that name. It checks its arguments, but knows nothing of autograd."""
    op = getattr(torch.ops.paddle_ops, f"_{name}").default
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    LIBRARY.impl(op, _on_meta, "Meta")
    if WHY_NO_CUDA:
        LIBRARY.impl(op, _refuse_cuda, "CUDA")
    kernel = direct_call(op)

    def call(*args: Any) -> Any:
        try:
            return kernel(*args)
        except (RuntimeError, ValueError) as error:
            if str(error).startswith(_INVALID_ARGUMENT):
                raise ValueError(str(error).removeprefix(_INVALID_ARGUMENT)) from None
            if str(error).startswith(_OUT_OF_MEMORY):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call

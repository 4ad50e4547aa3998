"""Tells ordinary eager calls from those that a tracer, a transform or autograd is watching."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from paddle_ops._core.torch_private import UNUSUAL_KEYS, has_dual_level, is_wrapped, thread_keys

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these hold real data and nothing is watching, so entries may be called directly."""
    if is_compiling() or thread_keys().raw_repr() & UNUSUAL_KEYS:
        return False
    for x in tensors:
        if x is not None and (type(x) not in PLAIN_TYPES or x.is_meta or is_wrapped(x)):
            return False
    return True


def needs_derivative(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return has_dual_level() and any(
        x is not None and x.is_floating_point() and forward_ad.unpack_dual(x).tangent is not None
        for x in tensors
    )


def is_last_derivative() -> bool:
    """Whether nothing will differentiate the backward pass that is running."""
    return not (torch.is_grad_enabled() or has_dual_level())


def refuse_derivatives(what: str, *tensors: Tensor | None) -> None:
    if needs_derivative(*tensors):
        raise RuntimeError(
            f"{what} does not support automatic differentiation, but an argument requires grad. "
            "Use the form that returns a new tensor, or torch.no_grad()."
        )


def is_capturing(like: Tensor) -> bool:
    """Whether work on this tensor goes into a CUDA graph instead of running."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()

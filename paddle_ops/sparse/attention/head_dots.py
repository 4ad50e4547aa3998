"""What each node adds to the scores of a GAT."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.autocast import promoted
from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_last_derivative, is_plain
from paddle_ops._core.torch_private import has_dual_level

_head_dots, _head_dots_gradients = entry("head_dots"), entry("head_dots_gradients")


class _HeadDots(torch.autograd.Function):
    """Only for eager calls on the CPU. It is no operator, so that saved programs never hold it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(x, vectors)
        return _head_dots(x, vectors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, vectors = ctx.saved_tensors
        if is_last_derivative() and is_plain(grad):
            by_x, shares = _head_dots_gradients(grad, x, vectors)
            return by_x, shares.sum(0)
        return (grad[..., None] * vectors[:, None]).sum(0), (grad[..., None] * x).sum(1)


def head_dots(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """`(x * vector).sum(2)` for each vector `[1, H, C]`, from one pass over `x [nodes, H, C]`."""
    joined = torch.cat(vectors)
    is_wide = x.dtype is joined.dtype and x.dtype in (torch.float32, torch.float64)
    if is_wide and x.is_cpu and joined.is_cpu and is_plain(x, joined) and not has_dual_level():
        return _HeadDots.apply(x, joined).unbind()
    dots = promoted(torch.bmm, joined.transpose(0, 1), x.permute(1, 2, 0))
    return tuple(by_head.T for by_head in dots.unbind(1))

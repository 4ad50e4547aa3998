"""A transposed copy of a dense operand, since the products gather whole rows."""

import torch
from torch import Tensor

from paddle_ops._core.library import entry
from paddle_ops._core.modes import (
    is_plain,
)
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops._core.torch_private import is_contiguous_or_false

_transposed_copy = entry("transposed_copy")


@operator("transposed_copy")
class TransposedCopy(Operator):
    x: Tensor

    linear_in = (("x",),)

    def run(self) -> Tensor:
        return _transposed_copy(self.x)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape[::-1])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return {"x": transposed(grad)}

    def fold(self, samples: Samples) -> Tensor:
        return self.x.mT.clone(memory_format=torch.contiguous_format)


def transposed(x: Tensor) -> Tensor:
    """Swaps the first and last dimensions, copying only if rows would not be contiguous."""
    if x.dim() == 3:
        return x.transpose(0, 2).contiguous()
    view = x.t()
    # A traced size may depend on data.
    is_contiguous = view.is_contiguous() if is_plain(x) else is_contiguous_or_false(view)
    return view if x.dim() == 1 or is_contiguous else TransposedCopy(x).apply()

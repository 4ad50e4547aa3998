"""A transposed copy of a dense operand, since the products gather whole rows."""

from collections.abc import Sequence

from torch import Tensor
from torch._prims_common import is_contiguous_or_false

from paddle_ops._core.function import Function, Saved
from paddle_ops._core.operator import Operator, is_plain
from paddle_ops._core.strides import row_major, transpose_out


class TransposedCopy(Function):
    schema = "transposed_copy(Tensor x) -> Tensor"
    linear_in = ((0,),)

    @staticmethod
    def allocate(x: Tensor) -> Tensor:
        return x.new_empty(x.shape[::-1])

    @staticmethod
    def compute(out: Tensor, x: Tensor) -> None:
        transpose_out(out, row_major(x))

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        return (transposed(grad),)


transposed_copy = Operator(TransposedCopy)


def transposed(x: Tensor) -> Tensor:
    """Swaps the first and last dimensions, copying only if rows would not be contiguous."""
    if x.dim() == 3:
        return x.transpose(0, 2).contiguous()
    view = x.t()
    # A traced size may depend on data.
    is_contiguous = view.is_contiguous() if is_plain(x) else is_contiguous_or_false(view)
    return view if x.dim() == 1 or is_contiguous else transposed_copy(x)

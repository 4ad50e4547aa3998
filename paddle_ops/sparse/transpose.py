"""A transposed copy of a dense operand, since the products gather whole rows."""

from collections.abc import Sequence

from torch import Tensor

from paddle_ops._function import Function, Saved
from paddle_ops._operator import Operator
from paddle_ops._strides import row_major, transpose_out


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
    return view if x.dim() == 1 or view.is_contiguous() else transposed_copy(x)

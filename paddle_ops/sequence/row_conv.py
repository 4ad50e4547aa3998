"""Depthwise convolution along each sequence."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.checks import check_floats, check_like
from paddle_ops._core.function import Function, Saved
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.strides import as_one_row, row_major
from paddle_ops.segments.reduce import column_sums
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.window import WINDOW, Window, make_window

_conv_out = declare_kernel(
    "row_conv_out",
    "Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, Tensor offsets, int start",
)
_backward_weight_out = declare_kernel(
    "row_conv_backward_weight_out",
    "Tensor(a!) out, Tensor x, Tensor grad_out, Tensor offsets, int start",
)


def _input_gradient(grad: Tensor, weight: Tensor, offsets: Tensor, window: Window) -> Tensor:
    return convolve(grad, weight.flip(0), None, offsets, *window.mirrored())


class RowConv(Function):
    schema = f"row_conv(Tensor x, Tensor weight, Tensor? bias, {WINDOW}) -> Tensor"
    linear_in = ((0,), (1, 2))
    constants: ClassVar = {2: None}

    @staticmethod
    def allocate(x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(*x.shape)

    @staticmethod
    def compute(
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor,
        start: int,
        _: int,
    ) -> None:
        _conv_out(out, row_major(x), row_major(weight), as_one_row(bias), offsets, start)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        x, weight, _, offsets, *window = saved.args
        return (
            _input_gradient(grad, weight, offsets, Window(*window)) if saved.needs[0] else None,
            weight_gradient(x, grad, offsets, *window) if saved.needs[1] else None,
            column_sums(grad) if saved.needs[2] else None,
        )


class WeightGradient(Function):
    schema = f"row_conv_backward_weight(Tensor x, Tensor grad_out, {WINDOW}) -> Tensor"
    linear_in = ((0,), (1,))

    @staticmethod
    def allocate(x: Tensor, grad: Tensor, offsets: Tensor, start: int, length: int) -> Tensor:
        return x.new_empty(length, x.shape[1])

    @staticmethod
    def compute(out: Tensor, x: Tensor, grad: Tensor, offsets: Tensor, start: int, _: int) -> None:
        _backward_weight_out(out, row_major(x), row_major(grad), offsets, start)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        x, grad_out, offsets, *window = saved.args
        return (
            _input_gradient(grad_out, grad, offsets, Window(*window)) if saved.needs[0] else None,
            convolve(x, grad, None, offsets, *window) if saved.needs[1] else None,
        )


convolve = Operator(RowConv)
weight_gradient = Operator(WeightGradient)
for _operator in (convolve, weight_gradient):
    _operator.counts_flops(lambda x, *rest: 2 * x[0] * x[1] * rest[-1])


def row_conv(
    x: Tensor,
    offsets: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    context_start: int = 0,
) -> Tensor:
    """Convolves each column with its own filter: `out[t] = sum(weight[k] * x[t + start + k])`.

    Rows beyond a sequence's ends count as zero. The default looks ahead, as in DeepSpeech 2;
    `context_start=-(K - 1)` is causal, as in Mamba.

    Args:
        x: `[T, D]` with `offsets [B + 1]`, or `[B, n, D]` or jagged with `offsets=None`.
        weight: `[K, D]`.
        bias: `[D]`.

    Returns:
        A tensor of the shape and form of `x`.

    >>> x, offsets = torch.tensor([[1.0], [2.0], [10.0], [20.0]]), torch.tensor([0, 2, 4])
    >>> row_conv(x, offsets, torch.ones(2, 1), context_start=-1).flatten().tolist()
    [1.0, 3.0, 10.0, 30.0]
    """
    batch = pack(x, offsets)
    rows, weight, bias = to_low_precision(batch.rows, weight, bias)
    check_floats("weight", weight, (2,))
    check_like("weight", weight, rows, (max(weight.shape[0], 1), rows.shape[1]))
    if bias is not None:
        check_like("bias", bias, rows, rows.shape[1:])
    window = make_window(context_start, int(weight.shape[0]))
    return batch.restore(convolve(rows, weight, bias, batch.offsets, *window))

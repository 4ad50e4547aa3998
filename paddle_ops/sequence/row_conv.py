"""Depthwise convolution along each sequence."""

from typing import ClassVar

from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.batching import fold_into_sequences
from paddle_ops._core.checks import check_floats, check_like
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops.segments.reduce import column_sums
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.window import Window, make_window

_conv, _backward_weight = entry("row_conv"), entry("row_conv_backward_weight")


def _input_gradient(grad: Tensor, weight: Tensor, offsets: Tensor, window: Window) -> Tensor:
    return RowConv(grad, weight.flip(0), None, offsets, *window.mirrored()).apply()


@operator("row_conv")
class RowConv(Operator):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    offsets: Tensor
    start: int
    length: int

    linear_in = (("x",), ("weight", "bias"))
    constants: ClassVar = {"bias": None}

    def run(self) -> Tensor:
        return _conv(self.x, self.weight, self.bias, self.offsets, self.start)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        window, found = Window(self.start, self.length), {}
        if "x" in saved.needs:
            found["x"] = _input_gradient(grad, self.weight, self.offsets, window)
        if "weight" in saved.needs:
            found["weight"] = WeightGradient(self.x, grad, self.offsets, *window).apply()
        if "bias" in saved.needs:
            found["bias"] = column_sums(grad)
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_sequences(self, samples, "x")

    def flops(self) -> int:
        return 2 * self.x.numel() * self.length


@operator("row_conv_backward_weight")
class WeightGradient(Operator):
    x: Tensor
    grad_out: Tensor
    offsets: Tensor
    start: int
    length: int

    linear_in = (("x",), ("grad_out",))

    def run(self) -> Tensor:
        return _backward_weight(self.x, self.grad_out, self.offsets, self.start, self.length)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.length, self.x.shape[1])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        window, found = Window(self.start, self.length), {}
        if "x" in saved.needs:
            found["x"] = _input_gradient(self.grad_out, grad, self.offsets, window)
        if "grad_out" in saved.needs:
            found["grad_out"] = RowConv(self.x, grad, None, self.offsets, *window).apply()
        return found

    def flops(self) -> int:
        return 2 * self.x.numel() * self.length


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
    return batch.restore(RowConv(rows, weight, bias, batch.offsets, *window).apply())

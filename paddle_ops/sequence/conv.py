"""Context projection and a filter as one operator."""

from typing import ClassVar

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.batching import fold_into_sequences
from paddle_ops._core.checks import accumulator_dtype, check_floats, check_like
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops.segments.reduce import column_sums, even_offsets
from paddle_ops.sequence import conv_routes
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.context_projection import BackwardWeight
from paddle_ops.sequence.window import Window, make_window


def _input_gradients(
    needs: frozenset[str], grad: Tensor, weight: Tensor, offsets: Tensor, window: Window
) -> Gradients:
    """The gradients of x and of the padding."""
    found = {}
    if "x" in needs:
        width, columns = weight.shape[0] // window.length, weight.shape[1]
        taps = weight.reshape(window.length, width, columns).flip(0).transpose(1, 2)
        mirrored = taps.reshape(window.length * columns, width)
        found["x"] = SequenceConv(grad, None, mirrored, None, offsets, *window.mirrored()).apply()
    if "padding" in needs:
        # Only rows near an edge read padding, and all at one distance from it read the same rows.
        # So sum them over the batch first, and treat the sums as one short sequence.
        wide = accumulator_dtype(grad.dtype)
        sides = (-window.before, window.after)
        edges = [BackwardWeight(grad.to(wide), offsets, side, 1).apply() for side in sides]
        short = even_offsets(1, window.padding_rows, grad.device)
        blocks = SequenceConv(torch.cat(edges), None, weight.to(wide).T, None, short, 0, 1).apply()
        found["padding"] = BackwardWeight(blocks, short, *window).apply().to(grad.dtype)
    return found


@operator("sequence_conv")
class SequenceConv(Operator):
    x: Tensor
    padding: Tensor | None
    weight: Tensor
    bias: Tensor | None
    offsets: Tensor
    start: int
    length: int

    linear_in = (("x", "padding"), ("weight", "bias"))
    constants: ClassVar = {"bias": None}

    def run(self) -> Tensor:
        window = self.offsets, self.start, self.length
        return conv_routes.convolve(self.x, self.padding, self.weight, self.bias, *window)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape[0], self.weight.shape[1])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        window = Window(self.start, self.length)
        found = _input_gradients(saved.needs, grad, self.weight, self.offsets, window)
        if "weight" in saved.needs:
            found["weight"] = WeightGradient(
                self.x, self.padding, grad, self.offsets, *window
            ).apply()
        if "bias" in saved.needs:
            found["bias"] = column_sums(grad)
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_sequences(self, samples, "x")

    def flops(self) -> int:
        return 2 * self.x.shape[0] * self.weight.numel()


@operator("sequence_conv_backward_weight")
class WeightGradient(Operator):
    x: Tensor
    padding: Tensor | None
    grad_out: Tensor
    offsets: Tensor
    start: int
    length: int

    linear_in = (("x", "padding"), ("grad_out",))

    def run(self) -> Tensor:
        window = self.offsets, self.start, self.length
        return conv_routes.weight_gradient(self.x, self.padding, self.grad_out, *window)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.length * self.x.shape[1], self.grad_out.shape[1])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        window = Window(self.start, self.length)
        found = _input_gradients(saved.needs, self.grad_out, grad, self.offsets, window)
        if "grad_out" in saved.needs:
            call = SequenceConv(self.x, self.padding, grad, None, self.offsets, *window)
            found["grad_out"] = call.apply()
        return found

    def flops(self) -> int:
        return 2 * self.x.numel() * self.length * self.grad_out.shape[1]


def sequence_conv(
    x: Tensor,
    offsets: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    context_start: int | None = None,
    padding_weight: Tensor | None = None,
) -> Tensor:
    """Computes `context_projection(x) @ weight + bias` without holding the `[T, L * D]` buffer.

    Args:
        x: `[T, D]` with `offsets [B + 1]`, or `[B, n, D]` or jagged with `offsets=None`.
        weight: `[L * D, M]`, the first tap's D rows first.
        bias: `[M]`.
        context_start, padding_weight: as in `context_projection`.

    Returns:
        `[T, M]`, in the form of `x`.

    >>> x, offsets = torch.tensor([[1.0], [2.0], [10.0], [20.0]]), torch.tensor([0, 2, 4])
    >>> sequence_conv(x, offsets, torch.ones(3, 1)).flatten().tolist()
    [3.0, 3.0, 30.0, 30.0]
    """
    batch = pack(x, offsets)
    rows, weight, bias, padding = to_low_precision(batch.rows, weight, bias, padding_weight)
    check_floats("weight", weight, (2,))
    check_like("weight", weight, rows)
    width = rows.shape[1]
    # Without columns the weight cannot tell the window's length, and no length changes the result.
    length = int(weight.shape[0] // width) if width else 1
    if length == 0 or weight.shape[0] != length * width:
        raise ValueError(
            f"weight has shape {list(weight.shape)}, "
            f"expected [L * {width}, M] for x of width {width}"
        )
    if bias is not None:
        check_like("bias", bias, rows, weight.shape[1:])
    window = make_window(context_start, length)
    window.check_padding(padding, rows)
    return batch.restore(SequenceConv(rows, padding, weight, bias, batch.offsets, *window).apply())

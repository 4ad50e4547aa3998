"""Context projection and a filter as one operator."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.checks import accumulator_dtype, check_floats, check_like
from paddle_ops._core.function import Function, Saved
from paddle_ops._core.operator import Operator
from paddle_ops.segments.reduce import column_sums, even_offsets
from paddle_ops.sequence import conv_routes
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.context_projection import backward_weight
from paddle_ops.sequence.window import WINDOW, Window, make_window


def _input_gradients(
    needs: Sequence[bool], grad: Tensor, weight: Tensor, offsets: Tensor, window: Window
) -> list[Tensor | None]:
    """The gradients of x and of the padding."""
    result: list[Tensor | None] = [None, None]
    if needs[0]:
        width, columns = weight.shape[0] // window.length, weight.shape[1]
        taps = weight.reshape(window.length, width, columns).flip(0).transpose(1, 2)
        mirrored = taps.reshape(window.length * columns, width)
        result[0] = convolve(grad, None, mirrored, None, offsets, *window.mirrored())
    if needs[1]:
        # Only rows near an edge read padding, and all at one distance from it read the same rows.
        # So sum them over the batch first, and treat the sums as one short sequence.
        wide = accumulator_dtype(grad.dtype)
        sides = (-window.before, window.after)
        edges = torch.cat([backward_weight(grad.to(wide), offsets, side, 1) for side in sides])
        short = even_offsets(1, window.padding_rows, grad.device)
        blocks = convolve(edges, None, weight.to(wide).T, None, short, 0, 1)
        result[1] = backward_weight(blocks, short, *window).to(grad.dtype)
    return result


class SequenceConv(Function):
    schema = (
        f"sequence_conv(Tensor x, Tensor? padding, Tensor weight, Tensor? bias, {WINDOW}) -> Tensor"
    )
    linear_in = ((0, 1), (2, 3))
    constants: ClassVar = {3: None}
    compute = staticmethod(conv_routes.convolve)

    @staticmethod
    def allocate(x: Tensor, padding: Tensor | None, weight: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape[0], weight.shape[1])

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        x, padding, weight, _, offsets, *window = saved.args
        return (
            *_input_gradients(saved.needs, grad, weight, offsets, Window(*window)),
            weight_gradient(x, padding, grad, offsets, *window) if saved.needs[2] else None,
            column_sums(grad) if saved.needs[3] else None,
        )


class WeightGradient(Function):
    schema = (
        "sequence_conv_backward_weight(Tensor x, Tensor? padding, Tensor grad_out, "
        f"{WINDOW}) -> Tensor"
    )
    linear_in = ((0, 1), (2,))
    compute = staticmethod(conv_routes.weight_gradient)

    @staticmethod
    def allocate(
        x: Tensor, padding: Tensor | None, grad: Tensor, offsets: Tensor, start: int, length: int
    ) -> Tensor:
        return x.new_empty(length * x.shape[1], grad.shape[1])

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        x, padding, grad_out, offsets, *window = saved.args
        return (
            *_input_gradients(saved.needs, grad_out, grad, offsets, Window(*window)),
            convolve(x, padding, grad, None, offsets, *window) if saved.needs[2] else None,
        )


convolve = Operator(SequenceConv)
weight_gradient = Operator(WeightGradient)
convolve.counts_flops(lambda x, padding, weight, *_: 2 * x[0] * weight[0] * weight[1])
weight_gradient.counts_flops(
    lambda x, padding, grad, *window: 2 * x[0] * window[2] * x[1] * grad[1]
)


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
    return batch.restore(convolve(rows, padding, weight, bias, batch.offsets, *window))

"""The convolution behind `sequence_conv` and `packed_conv1d`, and its gradients."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.batching import fold_into_sequences
from paddle_ops._core.checks import accumulator_dtype, check_floats, check_like
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops._core.schema import fields_getter
from paddle_ops.segments.reduce import column_sums, even_offsets
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.context_projection import BackwardWeight
from paddle_ops.sequence.conv_routes import Taps, choose_route
from paddle_ops.sequence.window import Window, make_window

_tap_fields = fields_getter(Taps._fields)


def _taps_of(call: Any) -> Taps:
    return Taps(*_tap_fields(call))


def _padding_gradient(grad: Tensor, weight: Tensor, offsets: Tensor, window: Window) -> Tensor:
    """Only rows near an edge read padding, and all at one distance from it read the same rows.

    So those are summed over the batch first, and the sums treated as one short sequence.
    """
    wide, total, sides = accumulator_dtype(grad.dtype), grad.shape[0], []
    wide_grad, weight = grad.to(wide), weight.to(wide)
    for rows, is_before in ((window.before, True), (window.after, False)):
        near = min(rows, total) if isinstance(total, int) else rows
        edge = BackwardWeight(wide_grad, offsets, -near if is_before else near, 1).apply()
        cuts = even_offsets(1, rows, grad.device), even_offsets(1, near, grad.device)
        taps = Taps(cuts[0], 0 if is_before else window.start - near, window.length, cuts[1])
        sides.append(InputGradient(edge, weight, taps, rows).apply())
    return torch.cat(sides).to(grad.dtype)


def _input_gradients(saved: Saved, grad: Tensor, weight: Tensor, taps: Taps) -> Gradients:
    found = {}
    if "x" in saved.needs:
        found["x"] = InputGradient(grad, weight, taps, saved.rows).apply()
    if "padding" in saved.needs:
        window = Window(taps.start, taps.length)
        found["padding"] = _padding_gradient(grad, weight, taps.offsets, window)
    return found


@operator("sequence_conv")
class SequenceConv(Operator):
    """The fields from `offsets` to `groups` are `Taps`. Rows of `padding` need their defaults."""

    x: Tensor
    padding: Tensor | None
    weight: Tensor
    bias: Tensor | None
    offsets: Tensor
    start: int
    length: int
    out_offsets: Tensor | None = None
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    out_rows: SymInt = 0  # Read only with `out_offsets`.

    linear_in = (("x", "padding"), ("weight", "bias"))
    constants: ClassVar = {"bias": None}

    def _shape(self) -> tuple[int, int]:
        return self.x.shape[0] if self.out_offsets is None else self.out_rows, self.weight.shape[1]

    def run(self) -> Tensor:
        x, padding = self.x, self.padding
        route = choose_route(x, _taps_of(self), x.shape, self._shape(), padding is not None)
        return route.run("convolve", x, padding, self.weight, self.bias)

    def fake(self) -> Tensor:
        return self.x.new_empty(self._shape())

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        taps = _taps_of(self)
        found = _input_gradients(saved, grad, self.weight, taps)
        if "weight" in saved.needs:
            found["weight"] = WeightGradient(self.x, self.padding, grad, *taps).apply()
        if "bias" in saved.needs:
            found["bias"] = column_sums(grad)
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_sequences(self, samples, "x") if self.out_offsets is None else None

    def flops(self) -> int:
        return 2 * self._shape()[0] * self.weight.numel()


@operator("sequence_conv_backward_data")
class InputGradient(Operator):
    grad_out: Tensor
    weight: Tensor
    taps: Taps
    rows: SymInt

    linear_in = (("grad_out",), ("weight",))

    def _shape(self) -> tuple[int, int]:
        return self.rows, self.weight.shape[0] // self.taps.length * self.taps.groups

    def run(self) -> Tensor:
        route = choose_route(self.grad_out, self.taps, self._shape(), self.grad_out.shape)
        return route.run("input_gradient", self.grad_out, self.weight)

    def fake(self) -> Tensor:
        return self.grad_out.new_empty(self._shape())

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        found = {}
        if "grad_out" in saved.needs:
            call = SequenceConv(grad, None, self.weight, None, *self.taps, saved.rows)
            found["grad_out"] = call.apply()
        if "weight" in saved.needs:
            found["weight"] = WeightGradient(grad, None, self.grad_out, *self.taps).apply()
        return found

    def flops(self) -> int:
        return 2 * self.grad_out.shape[0] * self.weight.numel()


@operator("sequence_conv_backward_weight")
class WeightGradient(Operator):
    x: Tensor
    padding: Tensor | None
    grad_out: Tensor
    offsets: Tensor
    start: int
    length: int
    out_offsets: Tensor | None = None
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    linear_in = (("x", "padding"), ("grad_out",))

    @classmethod
    def forgotten(cls, needs: frozenset[str]) -> list[str]:
        return []  # Its own gradient needs the number of rows of `grad_out`.

    def _rows(self) -> int:
        return self.length * (self.x.shape[1] // self.groups)

    def run(self) -> Tensor:
        x, padding, grad = self.x, self.padding, self.grad_out
        route = choose_route(x, _taps_of(self), x.shape, grad.shape, padding is not None)
        return route.run("weight_gradient", x, padding, grad)

    def fake(self) -> Tensor:
        return self.x.new_empty(self._rows(), self.grad_out.shape[1])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        taps = _taps_of(self)
        found = _input_gradients(saved, self.grad_out, grad, taps)
        if "grad_out" in saved.needs:
            call = SequenceConv(self.x, self.padding, grad, None, *taps, self.grad_out.shape[0])
            found["grad_out"] = call.apply()
        return found

    def flops(self) -> int:
        return 2 * self._rows() * self.grad_out.numel()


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
        x: `[T, D]` or `[1, T, D]` with `offsets [B + 1]`, or `[B, n, D]` or jagged with `None`.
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

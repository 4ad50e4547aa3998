"""Depthwise convolution along each sequence, with an activation and a state if wanted."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.batching import fold_into_sequences
from paddle_ops._core.checks import accumulator_dtype, check_floats, check_like
from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_last_derivative
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops.segments.reduce import column_sums, even_offsets
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.rearrange import Keep, Pad
from paddle_ops.sequence.window import Window, make_window

_conv, _backward = entry("row_conv"), entry("row_conv_backward")
_backward_weight = entry("row_conv_backward_weight")


def _as_rows(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.flatten(0, 1)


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
    state: Tensor | None = None  # [B, length - 1, D]: the rows before each sequence.

    linear_in = (("x", "state"), ("weight", "bias"))
    constants: ClassVar = {"bias": None}
    has_silu = False

    def run(self) -> Tensor:
        state = _as_rows(self.state)
        return _conv(self.x, self.weight, self.bias, state, self.offsets, self.start, self.has_silu)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return self.with_state(self.without_state(grad, saved.needs), grad, saved.needs)

    def heads_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows whose windows reach the state, padded with zeros, and their offsets."""
        kept, count = self.length - 1, self.offsets.shape[0] - 1
        heads = Pad(rows, self.offsets, kept, keep=Keep.FIRST).apply()
        return heads.reshape(count * kept, rows.shape[1]), even_offsets(count, kept, rows.device)

    def state_that_is_read(self, state: Tensor) -> Tensor:
        """An empty sequence's state may hold NaN, which a gradient of zero would not remove."""
        return state.where(self.offsets.diff()[:, None, None] > 0, 0)

    def head_slopes(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """`heads_of` the gradient before the activation."""
        return self.heads_of(grad)

    def with_state(self, found: Gradients, grad: Tensor, needs: frozenset[str]) -> Gradients:
        """To the first rows of a sequence, its state adds a convolution that looks ahead."""
        if "state" in needs or (self.state is not None and "weight" in needs):
            (slopes, cut), window = self.head_slopes(grad), Window(0, self.length)
            if "state" in needs:
                shape = cut.shape[0] - 1, self.length - 1, grad.shape[1]
                found["state"] = _input_gradient(slopes, self.weight, cut, window).view(shape)
            if "weight" in needs and self.state is not None:
                state = self.state_that_is_read(self.state).reshape(slopes.shape)
                more = WeightGradient(state, slopes, cut, *window).apply()
                found["weight"] = found["weight"] + more
        return found

    def without_state(self, grad: Tensor, needs: frozenset[str]) -> Gradients:
        if "x" in needs and "weight" in needs and is_last_derivative():
            return self.in_one_pass(grad, True)
        window, found = Window(self.start, self.length), {}
        if "x" in needs:
            found["x"] = _input_gradient(grad, self.weight, self.offsets, window)
        if "weight" in needs:
            found["weight"] = WeightGradient(self.x, grad, self.offsets, *window).apply()
        if "bias" in needs:
            found["bias"] = column_sums(grad)
        return found

    def in_one_pass(self, grad: Tensor, with_filter: bool) -> Gradients:
        """The weight's gradient lacks the products with the state."""
        bias, state = (self.bias, self.state) if self.has_silu else (None, None)
        operands = grad, self.x, self.weight, bias, state
        call = AllGradients(*operands, self.offsets, self.start, self.has_silu, with_filter)
        by_x, by_filter = call.apply()
        if not with_filter:
            return {"x": by_x}
        return {"x": by_x, "weight": by_filter[:-1], "bias": by_filter[-1]}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_sequences(self, samples, "x") if self.state is None else None

    def flops(self) -> int:
        return 2 * self.x.numel() * self.length


@operator("row_conv_silu")
class RowConvSilu(RowConv):
    """Nothing but the operands is kept for backward, which convolves again."""

    has_silu = True

    @classmethod
    def forgotten(cls, needs: frozenset[str]) -> Iterable[str]:
        return ()

    def _through_silu(self, change: Tensor, inner: Tensor) -> Tensor:
        wide = inner.to(accumulator_dtype(inner.dtype))
        gate = wide.sigmoid()
        return (change * (gate * (1 + wide * (1 - gate)))).to(inner.dtype)

    def head_slopes(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, cut = self.heads_of(self.x)
        state = None if self.state is None else self.state_that_is_read(self.state)
        inner = RowConv(x, self.weight, self.bias, cut, self.start, self.length, state).apply()
        return self._through_silu(self.heads_of(grad)[0], inner), cut

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        if is_last_derivative():
            found = self.in_one_pass(grad, not saved.needs <= {"x", "state"})
            return self.with_state(found, grad, saved.needs)
        linear = RowConv(**self.__dict__)
        return linear.gradients(self._through_silu(grad, linear.apply()), saved)

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        linear = RowConv(**self.__dict__)
        return self._through_silu(linear.tangent(tangents, kept), linear.apply())


@operator("row_conv_backward", results=2)
class AllGradients(Operator):
    """The gradient of x, and those of the weight and the bias as `[K + 1, D]`, from one pass."""

    grad_out: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor | None
    offsets: Tensor
    start: int
    has_silu: bool
    with_filter: bool

    def run(self) -> tuple[Tensor, Tensor]:
        operands = self.grad_out, self.x, self.weight, self.bias, _as_rows(self.state)
        return _backward(*operands, self.offsets, self.start, self.has_silu, self.with_filter)

    def fake(self) -> tuple[Tensor, Tensor]:
        rows = self.weight.shape[0] + 1 if self.with_filter else 0
        return self.x.new_empty(self.x.shape), self.x.new_empty(rows, self.x.shape[1])

    def flops(self) -> int:
        return 2 * self.x.numel() * self.weight.shape[0] * (1 + self.with_filter)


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


def check_activation(activation: str | None) -> None:
    if activation is not None and activation != "silu":
        raise ValueError(f"activation is {activation!r}, expected None or 'silu'")


def row_conv(
    x: Tensor,
    offsets: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    context_start: int = 0,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """Convolves each column with its own filter: `out[t] = sum(weight[k] * x[t + start + k])`.

    Rows beyond a sequence's ends count as zero. The default looks ahead, as in DeepSpeech 2;
    `context_start=-(K - 1)` is causal, as in Mamba, and only that window can have a state.

    Args:
        x: `[T, D]` or `[1, T, D]` with `offsets [B + 1]`, or `[B, n, D]` or jagged with `None`.
        weight: `[K, D]`.
        bias: `[D]`.
        activation: `None` or "silu", which follows the bias.
        initial_state: `[B, K - 1, D]`, the rows that precede each sequence, oldest first.
        return_final_state: whether to return the state from which each sequence continues.

    Returns:
        A tensor of the shape and form of `x`, or that and the final state.

    >>> x, offsets = torch.tensor([[1.0], [2.0], [10.0], [20.0]]), torch.tensor([0, 2, 4])
    >>> y, state = row_conv(x, offsets, torch.ones(2, 1), context_start=-1, return_final_state=True)
    >>> y.flatten().tolist(), state.flatten().tolist()
    ([1.0, 3.0, 10.0, 30.0], [2.0, 20.0])
    """
    batch = pack(x, offsets)
    rows, weight, bias, state = to_low_precision(batch.rows, weight, bias, initial_state)
    check_floats("weight", weight, (2,))
    check_like("weight", weight, rows, (max(weight.shape[0], 1), rows.shape[1]))
    if bias is not None:
        check_like("bias", bias, rows, rows.shape[1:])
    start, length = make_window(context_start, int(weight.shape[0]))
    if (state is not None or return_final_state) and start != 1 - length:
        raise ValueError(
            f"context_start is {start}, but a state needs the causal window, which is {1 - length}"
        )
    if state is not None:
        shape = batch.offsets.shape[0] - 1, length - 1, rows.shape[1]
        check_like("initial_state", state, rows, shape)
    check_activation(activation)
    kind = RowConv if activation is None else RowConvSilu
    y = batch.restore(kind(rows, weight, bias, batch.offsets, start, length, state).apply())
    if not return_final_state:
        return y
    return y, Pad(rows, batch.offsets, length - 1, keep=Keep.LAST, earlier=state).apply()

"""Context projection and its gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from paddle_ops._core.autocast import to_match
from paddle_ops._core.batching import fold_into_sequences
from paddle_ops._core.checks import check_accumulate, check_like, shares_memory
from paddle_ops._core.library import entry
from paddle_ops._core.modes import (
    refuse_derivatives,
)
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.window import Window, make_window

_project, _project_into = entry("context_projection"), entry("context_projection_into")
_gather, _gather_into = (
    entry("context_projection_backward"),
    entry("context_projection_backward_into"),
)


@operator("context_projection")
class ContextProjection(Operator):
    x: Tensor
    padding: Tensor | None
    offsets: Tensor
    start: int
    length: int

    linear_in = (("x", "padding"),)

    def run(self) -> Tensor:
        return _project(self.x, self.padding, self.offsets, self.start, self.length)

    def run_into(self, out: Tensor, accumulate: bool) -> None:
        _project_into(out, accumulate, self.x, self.padding, self.offsets, self.start, self.length)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape[0], self.length * self.x.shape[1])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        window, needs = (self.offsets, self.start, self.length), saved.needs
        return {
            "x": BackwardData(grad, *window).apply() if "x" in needs else None,
            "padding": BackwardWeight(grad, *window).apply() if "padding" in needs else None,
        }

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_sequences(self, samples, "x")


@operator("context_projection_backward_data")
class BackwardData(Operator):
    grad_out: Tensor
    offsets: Tensor
    start: int
    length: int

    linear_in = (("grad_out",),)
    of_padding = False

    def run(self) -> Tensor:
        return _gather(self.grad_out, self.offsets, self.start, self.length, self.of_padding)

    def run_into(self, out: Tensor, accumulate: bool) -> None:
        window = self.offsets, self.start, self.length
        _gather_into(out, accumulate, self.grad_out, *window, self.of_padding)

    def fake(self) -> Tensor:
        rows, width = self.grad_out.shape
        rows = Window(self.start, self.length).padding_rows if self.of_padding else rows
        return self.grad_out.new_empty(rows, width // self.length)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        x, padding = grad, None
        if self.of_padding:
            x, padding = grad.new_zeros((1, grad.shape[1])).expand(saved.rows, -1), grad
        projection = ContextProjection(x, padding, self.offsets, self.start, self.length)
        return {"grad_out": projection.apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        return None if self.of_padding else fold_into_sequences(self, samples, "grad_out")


@operator("context_projection_backward_weight")
class BackwardWeight(BackwardData):
    of_padding = True


def context_projection(
    x: Tensor,
    offsets: Tensor | None = None,
    *,
    context_length: int,
    context_start: int | None = None,
    padding_weight: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Concatenates each row's window of neighbours, never looking into another sequence.

    Block j of output row t is row `t + context_start + j` of the same sequence. Beyond its ends
    it is zero, or the row of `padding_weight` for that distance from the edge.

    Args:
        x: `[T, D]` or `[1, T, D]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged.
        context_length: L, the rows per window.
        context_start: the first row's distance from t; by default `-(L // 2)`.
        padding_weight: `[max(0, -start) + max(0, start + L - 1), D]`, the rows before, then after.
        out: receives the result, or with `accumulate` has it added.

    Returns:
        `[T, L * D]`, in the form of `x`.

    >>> x, offsets = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([0, 2, 3])
    >>> context_projection(x, offsets, context_length=3).tolist()
    [[0.0, 1.0, 2.0], [1.0, 2.0, 0.0], [0.0, 3.0, 0.0]]
    """
    batch, window = pack(x, offsets), make_window(context_start, context_length)
    padding = to_match(padding_weight, batch.rows)
    window.check_padding(padding, batch.rows)
    check_accumulate(out, accumulate)
    call = ContextProjection(batch.rows, padding, batch.offsets, *window)
    if out is None:
        return batch.restore(call.apply())
    total, width = batch.rows.shape[0], window.length * batch.rows.shape[1]
    call.into(batch.target("out", out, width), (total, width), accumulate)
    return out


def _backward(
    grad_out: Tensor,
    offsets: Tensor | None,
    window: Window,
    outs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    accumulate: bool,
) -> tuple[Any, Any]:
    """The wanted ones of (grad_x, grad_padding): new tensors, or `outs` if any is given."""
    batch = pack(grad_out, offsets, "grad_out")
    grad, rest = batch.rows, (batch.offsets, *window)
    if grad.shape[1] % window.length:
        raise ValueError(
            f"grad_out has width {grad.shape[1]}, "
            f"expected a multiple of context_length, {window.length}"
        )
    out_x, out_padding = outs
    if out_x is None and out_padding is None:
        return (
            batch.restore(BackwardData(grad, *rest).apply()) if wanted[0] else None,
            BackwardWeight(grad, *rest).apply() if wanted[1] else None,
        )

    # Both outputs are checked before either is written.
    width = grad.shape[1] // window.length
    target = None if out_x is None else batch.target("out", out_x, width)
    if out_padding is not None:
        check_like("out", out_padding, grad, (window.padding_rows, width))
    refuse_derivatives("out=", target, out_padding)
    if target is not None:
        grad = grad.clone() if out_padding is not None and shares_memory(target, grad) else grad
        BackwardData(grad, *rest).into(target, (grad.shape[0], width), accumulate)
    if out_padding is not None:
        BackwardWeight(grad, *rest).into(out_padding, out_padding.shape, accumulate)
    return out_x, out_padding


def context_projection_backward_data(
    grad_out: Tensor,
    offsets: Tensor | None = None,
    *,
    context_length: int,
    context_start: int | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient `[T, D]` of `context_projection`'s x, from `grad_out [T, L * D]`.

    >>> grad, offsets = torch.ones(3, 3), torch.tensor([0, 2, 3])
    >>> context_projection_backward_data(grad, offsets, context_length=3).tolist()
    [[2.0], [2.0], [1.0]]
    """
    check_accumulate(out, accumulate)
    window = make_window(context_start, context_length)
    return _backward(grad_out, offsets, window, (out, None), (True, False), accumulate)[0]


def context_projection_backward_weight(
    grad_out: Tensor,
    offsets: Tensor | None = None,
    *,
    context_length: int,
    context_start: int | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `context_projection`'s padding_weight, from `grad_out [T, L * D]`.

    >>> grad, offsets = torch.ones(3, 3), torch.tensor([0, 2, 3])
    >>> context_projection_backward_weight(grad, offsets, context_length=3).tolist()
    [[2.0], [2.0]]
    """
    check_accumulate(out, accumulate)
    window = make_window(context_start, context_length)
    return _backward(grad_out, offsets, window, (None, out), (False, True), accumulate)[1]


def context_projection_backward(
    grad_out: Tensor,
    offsets: Tensor | None = None,
    *,
    context_length: int,
    context_start: int | None = None,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    accumulate: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """Both gradients, `(grad_x, grad_padding)`. A `None` in the pair `out` skips that one.

    >>> grad, offsets = torch.ones(3, 3), torch.tensor([0, 2, 3])
    >>> [g.shape for g in context_projection_backward(grad, offsets, context_length=3)]
    [torch.Size([3, 1]), torch.Size([2, 1])]
    """
    check_accumulate(out, accumulate)
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"out must be a pair (grad_x, grad_padding), got {type(out).__name__}")
    window = make_window(context_start, context_length)
    return _backward(grad_out, offsets, window, out or (None, None), [out is None] * 2, accumulate)

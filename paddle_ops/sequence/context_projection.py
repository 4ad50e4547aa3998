"""Context projection and its gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from paddle_ops._core.autocast import to_match
from paddle_ops._core.checks import check_accumulate, check_like
from paddle_ops._core.function import Function, Saved
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator, refuse_derivatives
from paddle_ops._core.strides import optional_rows, row_major, shares_memory
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.window import WINDOW, Window, make_window

project_out = declare_kernel(
    "context_projection_out",
    f"Tensor(a!) out, Tensor x, Tensor? padding, {WINDOW}, int first_row, bool accumulate",
)
_backward_out = declare_kernel(
    "context_projection_backward_out",
    f"Tensor(a!)? grad_x, Tensor(b!)? grad_padding, Tensor grad_out, {WINDOW}, bool accumulate",
)


class ContextProjection(Function):
    schema = f"context_projection(Tensor x, Tensor? padding, {WINDOW}) -> Tensor"
    linear_in = ((0, 1),)

    @staticmethod
    def allocate(
        x: Tensor, padding: Tensor | None, offsets: Tensor, start: int, length: int
    ) -> Tensor:
        return x.new_empty(x.shape[0], length * x.shape[1])

    @staticmethod
    def compute(
        out: Tensor,
        x: Tensor,
        padding: Tensor | None,
        offsets: Tensor,
        start: int,
        length: int,
        accumulate: bool = False,
    ) -> None:
        project_out(
            out, row_major(x), optional_rows(padding), offsets, start, length, 0, accumulate
        )

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        window = saved.args[2:]
        return (
            backward_data(grad, *window) if saved.needs[0] else None,
            backward_weight(grad, *window) if saved.needs[1] else None,
        )


class BackwardData(Function):
    schema = f"context_projection_backward_data(Tensor grad_out, {WINDOW}) -> Tensor"
    linear_in = ((0,),)

    @staticmethod
    def allocate(grad: Tensor, offsets: Tensor, start: int, length: int) -> Tensor:
        return grad.new_empty(grad.shape[0], grad.shape[1] // length)

    @staticmethod
    def compute(
        out: Tensor,
        grad: Tensor,
        offsets: Tensor,
        start: int,
        length: int,
        accumulate: bool = False,
    ) -> None:
        _backward_out(out, None, row_major(grad), offsets, start, length, accumulate)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        return (project(grad, None, *saved.args[1:]),)


class BackwardWeight(Function):
    schema = f"context_projection_backward_weight(Tensor grad_out, {WINDOW}) -> Tensor"
    linear_in = ((0,),)

    @staticmethod
    def allocate(grad: Tensor, offsets: Tensor, start: int, length: int) -> Tensor:
        return grad.new_empty(Window(start, length).padding_rows, grad.shape[1] // length)

    @staticmethod
    def compute(
        out: Tensor,
        grad: Tensor,
        offsets: Tensor,
        start: int,
        length: int,
        accumulate: bool = False,
    ) -> None:
        _backward_out(None, out, row_major(grad), offsets, start, length, accumulate)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor]:
        zeros = grad.new_zeros((1, grad.shape[1])).expand(saved.rows, -1)
        return (project(zeros, grad, *saved.args[1:]),)


project = Operator(ContextProjection)
backward_data = Operator(BackwardData)
backward_weight = Operator(BackwardWeight)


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
        x: `[T, D]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged.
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
    args = batch.rows, padding, batch.offsets, *window
    if out is None:
        return batch.restore(project(*args))
    total, width = batch.rows.shape[0], window.length * batch.rows.shape[1]
    project.into(batch.target("out", out, width), (total, width), accumulate, *args)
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
            batch.restore(backward_data(grad, *rest)) if wanted[0] else None,
            backward_weight(grad, *rest) if wanted[1] else None,
        )

    # Both outputs are checked before either is written.
    width = grad.shape[1] // window.length
    target = None if out_x is None else batch.target("out", out_x, width)
    if out_padding is not None:
        check_like("out", out_padding, grad, (window.padding_rows, width))
    refuse_derivatives("out=", target, out_padding)
    if target is not None:
        grad = grad.clone() if out_padding is not None and shares_memory(target, grad) else grad
        backward_data.into(target, (grad.shape[0], width), accumulate, grad, *rest)
    if out_padding is not None:
        backward_weight.into(out_padding, out_padding.shape, accumulate, grad, *rest)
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

"""The kernels that merge a row-sparse tensor straight into a table, by some update rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.function import Function, Saved
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.strides import row_major, shares_memory
from paddle_ops.segments.group import Groups, find_groups

_COMMON = (
    "Tensor(a!) table, Tensor values, Tensor rows, Tensor offsets, Tensor? order, bool lazy, "
    "bool maximize, int? noise_key, float lr, float weight_decay"
)
sgd_out = declare_kernel(
    "sgd_out",
    f"{_COMMON}, Tensor(b!)? momentum_buffer, float momentum, float dampening, bool nesterov",
)
adagrad_out = declare_kernel("adagrad_out", f"{_COMMON}, Tensor(b!) sum, float eps, bool rowwise")
adam_out = declare_kernel(
    "adam_out",
    f"{_COMMON}, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, float beta1, float beta2, float eps, "
    "float step, bool decoupled",
)


def _has_own_rows(x: Tensor) -> bool:
    return x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1 and x.stride(0) >= x.shape[1])


def update_table(
    kernel: Callable[..., None], table: Tensor, values: Tensor, groups: Groups, *options: Any
) -> None:
    """Runs one of the kernels above. Tensors among `options` are state, updated like `table`."""
    values = row_major(values.clone() if shares_memory(table, values) else values)
    targets = [table, *options]
    copies = [
        x.contiguous() if isinstance(x, Tensor) and not _has_own_rows(x) else x for x in targets
    ]
    kernel(copies[0], values, *groups, *copies[1:])
    for target, copy in zip(targets, copies):
        if copy is not target:
            target.copy_(copy)
        elif isinstance(target, Tensor):
            torch.autograd.graph.increment_version(target)


def add_rows_(table: Tensor, values: Tensor, rows: Tensor, alpha: float) -> None:
    groups = find_groups(rows, table.shape[0])
    update_table(
        sgd_out, table, values, groups, True, False, None, -alpha, 0.0, None, 0.0, 0.0, False
    )


class AddRows(Function):
    """`dense`, or zeros of `height` rows, with `alpha * values[i]` added to row `rows[i]`."""

    schema = (
        "add_rows(Tensor values, Tensor? dense, Tensor rows, SymInt height, float alpha) -> Tensor"
    )
    linear_in = ((0, 1),)

    @staticmethod
    def allocate(
        values: Tensor, dense: Tensor | None, rows: Tensor, height: int, alpha: float
    ) -> Tensor:
        return values.new_empty(height, *values.shape[1:])

    @staticmethod
    def compute(
        out: Tensor, values: Tensor, dense: Tensor | None, rows: Tensor, height: int, alpha: float
    ) -> None:
        add_rows_(out.zero_() if dense is None else out.copy_(dense), values, rows, alpha)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        _, _, rows, _, alpha = saved.args
        by_values = grad.index_select(0, rows) * alpha if saved.needs[0] else None
        return by_values, grad if saved.needs[1] else None


add_rows = Operator(AddRows)

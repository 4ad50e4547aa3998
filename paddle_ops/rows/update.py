"""The kernels that merge a row-sparse tensor straight into a table, by some update rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.batching import fold_into_columns
from paddle_ops._core.checks import shares_memory
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops.segments.group import Groups, find_groups

sgd_out, adagrad_out, adam_out = entry("sgd_step"), entry("adagrad_step"), entry("adam_step")


def _has_own_rows(x: Tensor) -> bool:
    return x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1 and x.stride(0) >= x.shape[1])


def update_table(
    kernel: Callable[..., None], table: Tensor, values: Tensor, groups: Groups, *options: Any
) -> None:
    """Runs one of the kernels above. Tensors among `options` are state, updated like `table`."""
    values = values.clone() if shares_memory(table, values) else values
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


@operator("add_rows")
class AddRows(Operator):
    """`dense`, or zeros of `height` rows, with `alpha * values[i]` added to row `rows[i]`."""

    values: Tensor
    dense: Tensor | None
    rows: Tensor
    height: SymInt
    alpha: float = 1.0

    linear_in = (("values", "dense"),)

    def run(self) -> Tensor:
        out = self.fake().zero_() if self.dense is None else self.fake().copy_(self.dense)
        add_rows_(out, self.values, self.rows, self.alpha)
        return out

    def fake(self) -> Tensor:
        return self.values.new_empty(self.height, *self.values.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        is_needed = "values" in saved.needs
        by_values = grad.index_select(0, self.rows) * self.alpha if is_needed else None
        return {"values": by_values, "dense": grad}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"values": 1, "dense": 1}, 1)

"""Adagrad, with an accumulator for each element or for each row."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops.optim.optimizer import (
    Group,
    RowSparseOptimizer,
    State,
    count_step,
    new_step_count,
)
from paddle_ops.rows.pages import new_state
from paddle_ops.rows.shards import one_per_row
from paddle_ops.rows.update import AdagradRule


class Adagrad(RowSparseOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad` for dense and row-sparse gradients. It takes torch's arguments, and:

    Args:
        lazy: changes only the rows that a sparse gradient names. Otherwise weight decay moves the
            others too.
        rowwise: keeps one accumulator per row, `[height]`, of the row's mean squared gradient.
        stochastic_rounding, seed: as in `SGD`.

    >>> table = torch.nn.Embedding(3, 4, sparse=True)
    >>> optimizer = Adagrad(table.parameters(), rowwise=True)
    >>> table(torch.tensor([2, 0, 2])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[table.weight]["sum"]
    tensor([1., 0., 4.])
    """

    _buffers = ("sum",)
    _required = ("step", "sum")

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        lazy: bool = True,
        rowwise: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        rounding = {"stochastic_rounding": stochastic_rounding, "seed": seed}
        super().__init__(params, args, kwargs, lazy=lazy, rowwise=rowwise, **rounding)

    def add_param_group(self, param_group: Group) -> None:
        """Also creates the group's state, which `share_memory` and older torch expect to find."""
        super().add_param_group(param_group)
        for param in param_group["params"]:
            self.state[param] = self._new_state(param_group, param)

    def _new_state(self, group: Group, param: Tensor) -> State:
        start = self.defaults["initial_accumulator_value"]
        start = complex(start, start) if param.is_complex() else start
        dtype = accumulator_dtype(param.dtype)
        if group["rowwise"]:
            sums = one_per_row(param, start, dtype)
        else:
            sums = new_state(param, start, dtype)
        return {"step": new_step_count(), "sum": sums}

    def _buffer_shape(self, group: Group, param: Tensor) -> torch.Size:
        return param.shape[:1] if group["rowwise"] else param.shape

    def _needs_kernel(self, group: Group, param: Tensor, grad: Tensor) -> bool:
        return (group["rowwise"] and param.dim() > 1) or super()._needs_kernel(group, param, grad)

    def _advance(self, group: Group, param: Tensor, state: State) -> AdagradRule:
        if not state:
            state.update(self._new_state(group, param))
        lr = float(group["lr"]) / (1 + (count_step(state) - 1) * group["lr_decay"])
        return AdagradRule(
            lr, state["sum"], eps=float(group["eps"]), rowwise=bool(group["rowwise"])
        )

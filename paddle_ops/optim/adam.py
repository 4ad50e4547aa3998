"""Adam and AdamW."""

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
from paddle_ops.rows.update import AdamRule

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam(RowSparseOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` for dense and row-sparse gradients. It takes torch's arguments, and:

    Args:
        lazy: changes only the rows that a sparse gradient names, and only their moments. Otherwise
            the step is the one on the dense gradient. Bias correction counts all steps either way.
        stochastic_rounding, seed: as in `SGD`.

    >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([2, 0, 2])).sum().backward()
    >>> Adam(table.parameters(), lr=0.5).step()
    >>> table.weight.detach().flatten().round(decimals=3)
    tensor([-0.5000,  0.0000, -0.5000])
    """

    _buffers = (*_MOMENTS, "max_exp_avg_sq")
    _required = ("step", *_MOMENTS)

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        lazy: bool = True,
        stochastic_rounding: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            params, args, kwargs, lazy=lazy, stochastic_rounding=stochastic_rounding, seed=seed
        )

    def _advance(self, group: Group, param: Tensor, state: State) -> AdamRule:
        if not state:
            dtype = accumulator_dtype(param.dtype)
            moments = {name: new_state(param, 0, dtype) for name in _MOMENTS}
            state.update(step=new_step_count(), **moments)
        return AdamRule(
            lr=float(group["lr"]),
            exp_avg=state["exp_avg"],
            exp_avg_sq=state["exp_avg_sq"],
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            step=count_step(state),
            decoupled=bool(group["decoupled_weight_decay"]),
        )


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the arguments that `Adam` adds. Lazy steps decay only their rows.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> (0 * table(torch.tensor([1]))).sum().backward()
    >>> AdamW(table.parameters(), lr=0.5, weight_decay=0.5).step()
    >>> table.weight.tolist()
    [[1.0], [0.75]]
    """

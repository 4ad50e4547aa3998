"""RMSprop, by torch's formula or by Paddle's."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops.optim.optimizer import Group, RowSparseOptimizer, State, count_step, new_step_count
from paddle_ops.rows.pages import new_state
from paddle_ops.rows.update import RmspropRule


class RMSprop(RowSparseOptimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop` for dense and row-sparse gradients. It takes torch's arguments, and:

    Args:
        lazy: changes only the rows that a sparse gradient names. Otherwise the others' averages
            decay and momentum moves them, as with a dense gradient.
        paddle_formula: adds `eps` under the root, and keeps `lr` in the momentum buffer.
        stochastic_rounding, seed: as in `SGD`.

    >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([2, 0, 2])).sum().backward()
    >>> RMSprop(table.parameters(), lr=0.5, alpha=0.75).step()
    >>> table.weight.tolist()
    [[-1.0], [0.0], [-1.0]]
    """

    _buffers = ("square_avg", "grad_avg", "momentum_buffer")
    _required = ("step", "square_avg")

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        lazy: bool = False,
        paddle_formula: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        rounding = {"stochastic_rounding": stochastic_rounding, "seed": seed}
        super().__init__(params, args, kwargs, lazy=lazy, paddle_formula=paddle_formula, **rounding)

    def _needs_kernel(self, group: Group, param: Tensor, grad: Tensor) -> bool:
        return group["paddle_formula"] or super()._needs_kernel(group, param, grad)

    def _advance(self, group: Group, param: Tensor, state: State) -> RmspropRule:
        def buffer(name: str) -> Tensor:
            if name not in state:
                state[name] = new_state(param, 0, accumulator_dtype(param.dtype))
            return state[name]

        if not state:
            state["step"] = new_step_count()
        count_step(state)
        return RmspropRule(
            lr=float(group["lr"]),
            square_avg=buffer("square_avg"),
            grad_avg=buffer("grad_avg") if group["centered"] else None,
            momentum_buffer=buffer("momentum_buffer") if group["momentum"] > 0 else None,
            alpha=float(group["alpha"]),
            momentum=float(group["momentum"]),
            eps=float(group["eps"]),
            paddle_formula=bool(group["paddle_formula"]),
        )

"""SGD, with momentum and Nesterov's variant."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops.optim.optimizer import Group, RowSparseOptimizer, State
from paddle_ops.rows.pages import new_state
from paddle_ops.rows.update import SgdRule


class SGD(RowSparseOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` for dense and row-sparse gradients. It takes torch's arguments, and:

    Args:
        lazy: changes only the rows that a sparse gradient names. Otherwise momentum and weight
            decay move the others too, as with a dense gradient.
        stochastic_rounding: rounds bfloat16 parameters without bias, so small updates add up.
        seed: of that rounding.

    >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([2, 0, 2])).sum().backward()
    >>> SGD(table.parameters(), lr=0.5, momentum=0.9).step()
    >>> table.weight.tolist()
    [[-0.5], [0.0], [-1.0]]
    """

    _buffers = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        lazy: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            params, args, kwargs, lazy=lazy, stochastic_rounding=stochastic_rounding, seed=seed
        )

    def state_dict(self) -> dict[str, Any]:
        """Lists all parameters or none, since torch.distributed.checkpoint loads no other."""
        saved = super().state_dict()
        if saved["state"]:
            keys = (key for group in saved["param_groups"] for key in group["params"])
            saved["state"] = {key: {} for key in keys} | saved["state"]
        return saved

    def _advance(self, group: Group, param: Tensor, state: State) -> SgdRule:
        momentum, dampening = float(group["momentum"]), float(group["dampening"])
        if momentum and state.get("momentum_buffer") is None:
            state["momentum_buffer"] = new_state(param, 0, accumulator_dtype(param.dtype))
            dampening = 0.0  # torch starts the buffer at the whole gradient.
        return SgdRule(
            lr=float(group["lr"]),
            momentum_buffer=state["momentum_buffer"] if momentum else None,
            momentum=momentum,
            dampening=dampening,
            nesterov=bool(group["nesterov"]),
        )

"""Stops an optimizer that was made before a swap, and so would never train the sparse weights."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from paddle_ops._core.torch_private import without_dynamo
from paddle_ops.nn.parameters import sources_of

# The sparse layer for the `id` of each replaced weight. Most are freed, and leave, at once.
_successors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def refuse_stale_optimizers(replacements: Mapping[Module, Module]) -> None:
    for dense, sparse in replacements.items():
        for weight in sources_of(dense, "weight"):
            _successors[id(weight)] = sparse
            weakref.finalize(weight, _successors.pop, id(weight), None)
        _watch_steps()


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


@without_dynamo
def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if not _successors:
        return
    held = {id(param): param for group in optimizer.param_groups for param in group["params"]}
    for key, layer in list(_successors.items()):
        is_idle = key in held and held[key].grad is None  # The dense layer may still be in use.
        if is_idle and any(
            x.grad is not None and id(x) not in held for x in sources_of(layer, "values")
        ):
            raise RuntimeError(
                f"this optimizer holds the dense weight that {layer} has replaced, and would never "
                "train the sparse one: make the optimizer after swapping the layers"
            )

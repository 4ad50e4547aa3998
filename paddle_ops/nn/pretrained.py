"""Makes transformers' `save_pretrained` write the dense weights that `from_pretrained` looks for.

That builds the original architecture, and fills a weight that it misses with random numbers. A
layer does not know the model around it, so the method is wrapped for all models, once a sparse
layer has taken a dense one's place. It does nothing new for a model without such layers.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.nn import Module

from paddle_ops.nn.matrix_module import BUFFER_KEYS, MatrixModule
from paddle_ops.nn.parameters import pruned_names
from paddle_ops.sparse.matrix import SparseMatrix


def _replaces_dense(layer: Module) -> bool:
    return isinstance(layer, MatrixModule) and getattr(layer, "replaces", None) is not None


def _with_dense_weights(model: Module, state: dict[str, Any]) -> dict[str, Any]:
    state, made = dict(state), dict[Any, Tensor]()
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = name and f"{name}."
        for key in (prefix + pruned for pruned in pruned_names(layer)):
            if f"{key}_orig" in state:
                state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
        if _replaces_dense(layer) and prefix + "values" in state:
            values = state.pop(prefix + "values").detach()
            lists = {key: state.pop(prefix + key).cpu() for key in BUFFER_KEYS}
            if layer.values not in made:  # transformers knows tied weights by their memory.
                order = lists["order"].long()
                listed = values.cpu()[order] if len(order) else values.cpu()
                shape = lists["shape"].tolist()
                dense = SparseMatrix.csr(
                    lists["indptr"], lists["indices"], listed, shape
                ).to_dense()
                made[layer.values] = dense.T.contiguous() if layer.replaces == "Conv1D" else dense
            state[prefix + "weight"] = made[layer.values]
    return state


def _saving_dense(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def save_pretrained(model: Module, *args: Any, **kwargs: Any) -> Any:
        if not any(map(_replaces_dense, model.modules())):
            return save(model, *args, **kwargs)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict")
        state = model.state_dict() if state is None else state
        call.arguments["state_dict"] = _with_dense_weights(model, state)
        return save(*call.args, **call.kwargs)

    vars(save_pretrained)["saves_dense"] = True
    return save_pretrained


def prepare_transformers() -> None:
    """It never imports the library: no model of its can exist before that has happened."""
    kind: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if kind is not None and not hasattr(kind.save_pretrained, "saves_dense"):
        kind.save_pretrained = _saving_dense(kind.save_pretrained)

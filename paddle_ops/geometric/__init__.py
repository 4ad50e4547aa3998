"""Runs torch_geometric's layers on this package's kernels. Importing it needs torch_geometric."""

from typing import TypeVar

import torch
from torch_geometric.nn import MessagePassing

from paddle_ops.geometric import attention, sums
from paddle_ops.geometric.layer import Accelerated
from paddle_ops.sparse.edge_lists import GraphStore

__all__ = ["accelerate", "coverage"]

Model = TypeVar("Model", bound=torch.nn.Module)
_ACCELERATED = {layer.STOCK: layer for layer in (*sums.LAYERS, *attention.LAYERS)}


def accelerate(model: Model) -> Model:
    """Makes the covered layers of `model` use fused kernels, in place, and returns it.

    Calls, results, gradients, state dicts and pickles stay torch_geometric's. Whatever is not
    covered runs its own code; `coverage` tells which.

    >>> from torch_geometric.nn import GCNConv
    >>> layer = accelerate(GCNConv(4, 2))
    >>> layer(torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 2])
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    store = GraphStore()
    for module in model.modules():
        if type(module) in _ACCELERATED and not _ACCELERATED[type(module)].obstacle_in_class():
            module.__class__ = _ACCELERATED[type(module)]
        if isinstance(module, Accelerated):
            module.share(store)
    return model


def _status(layer: MessagePassing) -> str:
    if isinstance(layer, Accelerated):
        return layer.obstacle() or layer.obstacle_in_last_call() or "accelerated"
    if type(layer) in _ACCELERATED:
        return _ACCELERATED[type(layer)].obstacle_in_class() or "accelerate was not called on it"
    return f"{type(layer).__name__} is not a covered class"


def coverage(model: torch.nn.Module) -> dict[str, str]:
    """For each message-passing layer by name: "accelerated", or why it runs its own code.

    That takes in the arguments of the layer's last eager call.

    >>> from torch_geometric.nn import ChebConv, GCNConv
    >>> coverage(accelerate(torch.nn.ModuleList([GCNConv(4, 2), ChebConv(2, 2, K=2)])))
    {'0': 'accelerated', '1': 'ChebConv is not a covered class'}
    """
    return {name: _status(x) for name, x in model.named_modules() if isinstance(x, MessagePassing)}

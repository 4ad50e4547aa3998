"""Puts new layers in the places of old ones."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from paddle_ops._core.torch_private import children_by_name, hand_over_hooks
from paddle_ops.nn.parameters import REPARAMETRIZING


def check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def swap(model: Module, replacements: Mapping[Module, Module]) -> Any:
    """In every place where they stand, with their hooks and modes. Returns the new root."""
    for old, new in replacements.items():
        new.train(old.training)
        hand_over_hooks(old, new, leave_out=REPARAMETRIZING)
    for owner in list(model.modules()):
        for name, child in children_by_name(owner).items():
            if child in replacements:
                setattr(owner, name, replacements[child])
    return replacements.get(model, model)

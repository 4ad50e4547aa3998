"""How SparseMatrix and SelectedRows are stored, and how torch looks inside them."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from paddle_ops._core.torch_private import pytree

FORMAT = 1


def stored(**fields: Any) -> dict[str, Any]:
    """The pickled form: a versioned dict of tensors and numbers."""
    return {"format": FORMAT, **fields}


def check_format(state: dict[str, Any], what: str) -> None:
    if state.get("format") != FORMAT:
        raise ValueError(
            f"this {what} was stored in format {state.get('format')!r}, but this version of "
            f"paddle_ops reads format {FORMAT}; upgrade paddle_ops"
        )


def unpickled_tensors_are_filled() -> bool:
    """False while torch loads its format from before 1.6, which fills them after unpickling.

    torch marks such storages, but the mark is lost on the way to a GPU and stays once filled.
    """
    return all(frame.f_code.co_name != "_legacy_load" for frame, _ in traceback.walk_stack(None))


def register_container(
    cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    """Lets `torch.load(weights_only=True)`, `torch.export` and `torch.func` handle the class."""
    # Pickles refer to the public name, so they outlive any move of the defining file.
    cls.__module__ = "paddle_ops"
    torch.serialization.add_safe_globals([cls])

    def flatten_with_keys(container: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(container)
        return [(pytree.SequenceKey(i), leaf) for i, leaf in enumerate(leaves)], context

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"paddle_ops.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )

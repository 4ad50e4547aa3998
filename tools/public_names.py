"""The package's public functions and classes, for the API reference and the tests that cover it."""

import inspect
from collections.abc import Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import paddle_ops


def _members(module: ModuleType, prefix: str) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from _members(member, f"{name}.")
        else:
            yield prefix + name, member


def public_objects() -> dict[str, Any]:
    """By names such as "matmul" and "nn.RowConv"."""
    objects = dict(_members(paddle_ops, ""))
    if find_spec("torch_geometric"):  # That module needs it, and so is not in `__all__`.
        objects.update(_members(paddle_ops.geometric, "geometric."))
    return objects


def signature(name: str, function: Any) -> str:
    """As the manual spells it: no annotations, and double quotes."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return name + str(inspect.Signature(bare)).replace("'", '"')

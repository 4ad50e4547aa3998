"""The package's public functions and classes, for the API reference and the tests that cover it."""

import inspect
from collections.abc import Iterator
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
    return dict(_members(paddle_ops, ""))


def signature(name: str, function: Any) -> str:
    """As the manual spells it: no annotations, and double quotes."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return name + str(inspect.Signature(bare)).replace("'", '"')

"""How torch.export and torch.func take a SparseMatrix apart.

The leaves are `offsets`, `indices`, `order`, `values` and an extent: an empty tensor `[minor, 0]`,
since only the size of a tensor can be dynamic. The context says what a program cannot vary.

Programs that release 0.1.0 saved have no extent, and the context `[minor, transposed]`.
"""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.containers import register_container
from paddle_ops._core.torch_private import expected_program_inputs, register_flatten_spec
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import lend
from paddle_ops.sparse.matrix import SparseMatrix

_EXTENT = "_extent"


def _extent(m: SparseMatrix) -> Any:
    """The same object each time: export marks the dynamic sizes on the leaves themselves."""
    offsets, minor = m.pattern.offsets, m.pattern.minor
    if torch.compiler.is_dynamo_compiling():
        return offsets.new_empty(minor, 0)
    pattern, extent = vars(m).get(_EXTENT, (None, None))
    if pattern is not m.pattern:
        extent = offsets.new_empty(minor, 0) if isinstance(offsets, Tensor) else None
        if type(extent) is type(offsets):  # Not a tracer's tensor beside real ones.
            vars(m)[_EXTENT] = m.pattern, extent
    return extent


def _has_fixed_size(spec: Any) -> bool:
    if spec.type is SparseMatrix:
        return isinstance(spec.context, list)
    return any(_has_fixed_size(child) for child in spec.children())


def _flatten_as(m: SparseMatrix, has_fixed_size: bool) -> tuple[list[Any], Any]:
    lend(m.pattern)
    offsets, indices, order, minor, transposed = m.pattern
    if has_fixed_size:
        return [offsets, indices, order, m.values], [minor, transposed]
    return [offsets, indices, order, m.values, _extent(m)], {"transposed": transposed}


def _flatten(m: SparseMatrix) -> tuple[list[Any], Any]:
    expected = expected_program_inputs()
    return _flatten_as(m, expected is not None and _has_fixed_size(expected))


def _flatten_for_program(m: SparseMatrix, spec: Any) -> list[Any]:
    leaves, context = _flatten_as(m, isinstance(spec.context, list))
    if context != spec.context:
        raise ValueError(f"the program takes a SparseMatrix with {spec.context}, got {context}")
    return leaves


def _unflatten(leaves: Any, context: Any) -> SparseMatrix:
    """torch also fills containers with placeholders, which must come out again as they went in."""
    if isinstance(context, list):
        offsets, indices, order, values = leaves
        return SparseMatrix(Segments(offsets, indices, order, *context), values)
    offsets, indices, order, values, extent = leaves
    minor = extent.shape[-2] if isinstance(extent, Tensor) and extent.dim() > 1 else 0
    m = SparseMatrix(Segments(offsets, indices, order, minor, context["transposed"]), values)
    if not torch.compiler.is_dynamo_compiling():
        vars(m)[_EXTENT] = m.pattern, extent
    return m


register_container(SparseMatrix, _flatten, _unflatten)
register_flatten_spec(SparseMatrix, _flatten_for_program)

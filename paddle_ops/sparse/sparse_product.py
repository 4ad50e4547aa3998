"""Sparse x sparse. The derivatives of the product and of its gradients are made of the two."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from paddle_ops._core.operator import Gradients, Operator, Saved, SymInt, operator
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import own
from paddle_ops.sparse.pattern import unknown_count
from paddle_ops.sparse.product_routes import left_gradient, multiply


def _right(call: Any) -> Segments:
    """An operator can have one field of `Segments`, so the right pattern is spelled out."""
    parts = call.right_offsets, call.right_indices, call.right_order
    return Segments(*parts, call.right_minor, call.right_transposed)


@operator("sparse_product", results=3, is_graph_safe=False)
class SparseProduct(Operator):
    """The values, offsets and indices of the product, sorted by row and then by column."""

    left_values: Tensor
    right_values: Tensor
    left: Segments
    right_offsets: Tensor
    right_indices: Tensor | None
    right_order: Tensor | None
    right_minor: SymInt
    right_transposed: bool

    linear_in = (("left_values",), ("right_values",))
    keeps = (1, 2)

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        return multiply(self.left_values, self.right_values, self.left, _right(self))

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        values = self.left_values
        entries = unknown_count(values)
        return (
            values.new_empty(entries, *values.shape[1:]),
            values.new_empty(self.left.shape[0] + 1, dtype=torch.int64),
            values.new_empty(entries, dtype=torch.int32),
        )

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        sides = {"left_values": self.right_values, "right_values": self.left_values}
        patterns: Any = (*saved.results, self.left, *_right(self))
        return {
            name: SparseProductGradient(grad, other, name == "left_values", *patterns).apply()
            for name, other in sides.items()
            if name in saved.needs
        }

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        first, *others = (self.but(**{name: x}).apply()[0] for name, x in tangents.items())
        return sum(others, first)


@operator("sparse_product_gradient", is_graph_safe=False)
class SparseProductGradient(Operator):
    """The gradient of one operand's values, from the product's and the `other` operand's values."""

    grad: Tensor
    other: Tensor
    of_left: bool
    product_offsets: Tensor
    product_indices: Tensor
    left: Segments
    right_offsets: Tensor
    right_indices: Tensor | None
    right_order: Tensor | None
    right_minor: SymInt
    right_transposed: bool

    linear_in = (("grad",), ("other",))

    def run(self) -> Tensor:
        left, right = self.left, _right(self)
        product = Segments(self.product_offsets, self.product_indices, None, right.shape[1])
        if self.of_left:
            return left_gradient(self.grad, self.other, left, right, product)
        return left_gradient(self.grad, self.other, right.t(), left.t(), product.t())

    def fake(self) -> Tensor:
        pattern = self.left if self.of_left else _right(self)
        return self.grad.new_empty(pattern.nnz, *self.grad.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        found = {}
        if "grad" in saved.needs:
            a, b = (grad, self.other) if self.of_left else (self.other, grad)
            found["grad"] = SparseProduct(a, b, self.left, *_right(self)).apply()[0]
        if "other" in saved.needs:
            found["other"] = self.but(other=grad, of_left=not self.of_left).apply()
        return found


def _renumbered(*patterns: Segments) -> tuple[Tensor | None, Sequence[Segments]]:
    """Numbers indices by rank where their range dwarfs them, as with hashed features.

    Also returns the index that each rank stands for, or None if nothing changed.
    """
    size, entries = patterns[0].minor, sum(pattern.nnz for pattern in patterns)
    if not statically_known_true(size > 4 * entries + (1 << 20)):
        return None, patterns
    lists: list[Any] = [pattern.indices for pattern in patterns]
    names = torch.cat(lists).sort().values
    return names, [
        pattern._replace(indices=torch.searchsorted(names, x, out_int32=True), minor=entries)
        for pattern, x in zip(patterns, lists)
    ]


def sparse_product(
    a: Tensor, b: Tensor, left: Segments, right: Segments
) -> tuple[Segments, Tensor]:
    """The pattern and values of the product of checked operands."""
    width, columns = right.shape[1], None
    if not right.transposed:
        columns, (right,) = _renumbered(right)
    elif not left.transposed:
        _, (left, right) = _renumbered(left, right)
    values, offsets, indices = SparseProduct(a, b, left, *right).apply()
    if columns is not None:
        indices = columns.index_select(0, indices)
    return own(Segments(offsets, indices, None, width)), values

"""Attention and its first gradients, each from one entry that stores nothing per edge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_last_derivative
from paddle_ops._core.operator import Gradients, Operator, Saved, operator
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import for_entry
from paddle_ops.segments.reduce import column_sums
from paddle_ops.sparse.attention.composed import Composed

_attention, _attention_gradients = entry("attention"), entry("attention_gradients")


@dataclass(eq=False, repr=False)
class _Operands(Operator):
    target: Tensor
    source: Tensor
    value: Tensor
    weight: Tensor | None
    bias: Tensor | None
    is_additive: bool
    factor: float  # The scale of a dot product, or the negative slope of a sum.
    seed: Tensor | None
    dropout_p: float
    pattern: Segments

    def _arguments(self) -> tuple[Any, ...]:
        tensors = self.target, self.source, self.value, self.weight, self.bias
        return *tensors, self.is_additive, self.factor, self.seed, self.dropout_p

    def _forward_flops(self) -> int:
        keys = math.prod(self.target.shape[1:]) if self.target.dim() == 3 else 0
        return 2 * self.pattern.nnz * (keys + math.prod(self.value.shape[1:]))


@operator("attention", results=2)
class Attention(_Operands):
    """Also returns the largest score of each row and head, from which backward starts."""

    operands = ("target", "source", "value", "weight", "bias")
    keeps = (1,)

    def run(self) -> tuple[Tensor, Tensor]:
        return _attention(*self._arguments(), *for_entry(self.pattern))

    def fake(self) -> tuple[Tensor, Tensor]:
        out = self.value.new_empty(self.target.shape[0], *self.value.shape[1:])
        return out, out.new_empty(out.shape[:2], dtype=accumulator_dtype(out.dtype))

    def _dropout_factors(self) -> Tensor | None:
        """For each entry and head: what the call gives with a row per entry and values of 1."""
        if self.seed is None:
            return None
        entries, heads, device = self.pattern.nnz, self.value.shape[1], self.value.device
        ones = torch.ones(1, heads, 1, dtype=accumulator_dtype(self.value.dtype), device=device)
        columns = torch.zeros(entries, dtype=torch.int32, device=device)
        alone = Segments(torch.arange(entries + 1, device=device), columns, None, 1)
        operands = ones[..., 0].expand(entries, heads), ones[..., 0], ones, None, None
        return Attention(*operands, True, 0.0, self.seed, self.dropout_p, alone).apply()[0][..., 0]

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        if not is_last_derivative():
            return Composed(self, self._dropout_factors()).gradients(grad, saved.needs)
        wanted = saved.needs != {"target"}, "bias" in saved.needs
        given: Sequence[Any] = self.pattern, grad, *saved.results, *wanted
        call = AttentionGradients(*self._arguments(), *given)
        return dict(zip(self.operands, call.apply()))

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        return Composed(self, self._dropout_factors()).tangent(tangents)

    def flops(self) -> int:
        return self._forward_flops()


# Inductor's CUDA graphs copy a pattern that they are given, and would transpose each copy anew.
@operator("attention_gradients", results=5, is_graph_safe=False)
class AttentionGradients(_Operands):
    """Those of `Attention.operands`. Unless it `walks_columns`, all but the first have no rows."""

    grad: Tensor
    largest: Tensor
    walks_columns: bool
    wants_bias: bool

    def run(self) -> tuple[Tensor, ...]:
        pattern = for_entry(self.pattern, self.walks_columns and not self.pattern.transposed)
        given = self.grad, self.largest, self.walks_columns, self.wants_bias
        *by_nodes, by_bias, shares = _attention_gradients(*given, *self._arguments(), *pattern)
        if self.weight is None or not self.walks_columns:
            return *by_nodes, self.value.new_empty(0), by_bias
        return *by_nodes, column_sums(shares).to(self.weight.dtype), by_bias

    def fake(self) -> tuple[Tensor, ...]:
        target, value, walks = self.target, self.value, self.walks_columns
        columns = value.shape[0] if walks else 0
        shapes = (
            target.shape,
            (columns, *target.shape[1:]),
            (columns, *value.shape[1:]),
            self.weight.shape if walks and self.weight is not None else (0,),
            (self.pattern.nnz if walks and self.wants_bias else 0, value.shape[1]),
        )
        return tuple(value.new_empty(shape) for shape in shapes)

    def flops(self) -> int:
        return (1 + self.walks_columns) * self._forward_flops()

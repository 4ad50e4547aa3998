"""Sparse x dense and sampled products. The derivatives of each are made of the two.

`winners`, from a maximum or minimum, lets an entry count only in the columns that it won. It has
a row for each of the pattern's rows if `by_row`, and for each of its columns otherwise.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.autocast import cast_all
from paddle_ops._core.checks import HALVES
from paddle_ops._core.library import entry
from paddle_ops._core.modes import (
    is_last_derivative,
)
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops._core.torch_private import is_batched
from paddle_ops.segments.convert import RowLengths
from paddle_ops.segments.layout import Pooling, Segments
from paddle_ops.segments.plans import as_stored, for_entry
from paddle_ops.sparse.table_gradient import row_sparse_gradient

_spmm, _spmm_into, _spmm_extreme = entry("spmm"), entry("spmm_into"), entry("spmm_extreme")
_sddmm, _sddmm_into = entry("sddmm"), entry("sddmm_into")
_spmm_gradients = entry("spmm_gradients")


def _row_size(dense: Tensor) -> int:
    return math.prod(dense.shape[1:])


def _as_heads(x: Any, has_heads: bool) -> Any:
    """From `[samples, rows, (H), ...]` to `[rows, samples * H, ...]`."""
    if x is None:
        return None
    return x.movedim(0, 1).flatten(1, 2) if has_heads else x.movedim(0, 1)


def _fold_into_heads(call: Any, samples: Samples, names: Sequence[str]) -> Any:
    """The last of `names` is a dense operand."""
    if not samples.only(*names, "winners"):
        return None
    has_heads = samples.of(call, names[-1]).dim() == 4
    folded = {name: _as_heads(samples.of(call, name), has_heads) for name in names}
    if getattr(call, "winners", None) is not None:
        folded["winners"] = _as_heads(samples.of(call, "winners"), has_heads)

    def unfold(x: Tensor) -> Tensor:
        return (x.unflatten(1, (samples.size, -1)) if has_heads else x).movedim(1, 0)

    result = call.but(**folded).apply()
    return tuple(map(unfold, result)) if isinstance(result, tuple) else unfold(result)


@operator("spmm")
class Spmm(Operator):
    """`pattern @ dense`, or its mean over each row's entries."""

    values: Tensor | None
    dense: Tensor
    _: KW_ONLY
    winners: Tensor | None = None
    by_row: bool = True
    pooling: int = Pooling.SUM
    sparse_grad: bool = False  # For the gradient of `dense`.
    pattern: Segments

    linear_in = (("values",), ("dense",))

    def _arguments(self) -> tuple[Any, ...]:
        is_plain_sum = self.pattern.transposed and self.winners is None and not self.pooling
        pattern = for_entry(self.pattern, False, _row_size(self.dense) if is_plain_sum else 0)
        return self.values, self.dense, self.winners, self.by_row, self.pooling, *pattern

    def run(self) -> Tensor:
        return _spmm(*self._arguments())

    def run_into(self, out: Tensor, accumulate: bool) -> None:
        _spmm_into(out, accumulate, *self._arguments())

    def fake(self) -> Tensor:
        return self.dense.new_empty(self.pattern.shape[0], *self.dense.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return self.both_gradients(grad, saved.needs)

    def both_gradients(self, grad: Tensor, needs: frozenset[str]) -> Gradients:
        """One entry gives both, unless they are to be differentiated again or sparse."""
        if self.sparse_grad and "dense" in needs:
            found = self.both_gradients(grad, needs - {"dense"}) if "values" in needs else {}
            return found | {"dense": row_sparse_gradient(self, grad)}
        if self.pooling == Pooling.MEAN and grad.dtype in HALVES:
            # Each entry's share could underflow in half precision, and would be rounded twice.
            values, dense, wide = cast_all(torch.float32, self.values, self.dense, grad)
            found = self.but(values=values, dense=dense).both_gradients(wide, needs)
            return {name: found[name].to(grad.dtype) for name in needs}
        if not is_last_derivative() or is_vmapped(grad):
            return self._composed_gradients(grad, needs)
        by_values, by_dense = SpmmGradients(
            grad,
            self.values,
            self.dense if "values" in needs else None,
            self.winners,
            self.by_row,
            self.pooling,
            "dense" in needs,
            self.pattern,
        ).apply()
        return {"values": by_values, "dense": by_dense}

    def _composed_gradients(self, grad: Tensor, needs: frozenset[str]) -> Gradients:
        values, winners, pattern, found = self.values, self.winners, self.pattern, {}
        if self.pooling == Pooling.MEAN:
            lengths = RowLengths(pattern).apply().clamp(min=1)
            grad = grad / lengths.view(-1, *[1] * (grad.dim() - 1))
        if "values" in needs:
            found["values"] = Sddmm(
                grad, self.dense, winners=winners, by_row=self.by_row, pattern=pattern
            ).apply()
        if "dense" in needs:
            found["dense"] = Spmm(
                values, grad, winners=winners, by_row=not self.by_row, pattern=pattern.t()
            ).apply()
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return None if self.sparse_grad else _fold_into_heads(self, samples, ("values", "dense"))

    def flops(self) -> int:
        return 2 * self.pattern.nnz * _row_size(self.dense)


def is_vmapped(grad: Tensor) -> bool:
    """Then the composed operators serve, since they fold the batch."""
    return not torch.compiler.is_dynamo_compiling() and is_batched(grad)


# Inductor's CUDA graphs copy a pattern that they are given, and would transpose each copy anew.
@operator("spmm_gradients", results=2, is_graph_safe=False)
class SpmmGradients(Operator):
    """The gradients of `values`, if `dense` is given, and of `dense`. An unwanted one is empty."""

    grad: Tensor
    values: Tensor | None
    dense: Tensor | None
    winners: Tensor | None
    by_row: bool
    pooling: int
    wants_dense: bool
    pattern: Segments

    def run(self) -> tuple[Tensor, Tensor]:
        grad, winners, stored = self.grad, self.winners, self.pattern
        if stored.transposed:
            pattern = for_entry(stored) if self.pooling else as_stored(stored)
        else:
            pattern = for_entry(stored, self.wants_dense, _row_size(grad) if winners is None else 0)
        options = self.by_row, self.pooling, self.wants_dense
        return _spmm_gradients(grad, self.values, self.dense, winners, *options, *pattern)

    def fake(self) -> tuple[Tensor, Tensor]:
        grad, pattern = self.grad, self.pattern
        per_entry = (0,) if self.dense is None else (pattern.nnz, *grad.shape[1:-1])
        rows = pattern.shape[1] if self.wants_dense else 0
        return grad.new_empty(per_entry), grad.new_empty(rows, *grad.shape[1:])

    def flops(self) -> int:
        passes = self.wants_dense + (self.dense is not None)
        return passes * 2 * self.pattern.nnz * _row_size(self.grad)


@operator("spmm_extreme", results=2)
class SpmmExtreme(Operator):
    """The largest or smallest of each row's products, and the entries that they came from."""

    values: Tensor | None
    dense: Tensor
    _: KW_ONLY
    minimum: bool
    sparse_grad: bool = False
    pattern: Segments

    linear_in = (("values",), ("dense",))
    keeps = (1,)

    def run(self) -> tuple[Tensor, Tensor]:
        return _spmm_extreme(self.values, self.dense, self.minimum, *for_entry(self.pattern))

    def fake(self) -> tuple[Tensor, Tensor]:
        out = self._as_sum(None).fake()
        return out, torch.empty_like(out, dtype=torch.int32)

    def _as_sum(self, winners: Tensor | None) -> Spmm:
        return Spmm(
            self.values,
            self.dense,
            winners=winners,
            sparse_grad=self.sparse_grad,
            pattern=self.pattern,
        )

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        return self._as_sum(saved.results[0]).both_gradients(grad, saved.needs)

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        return self._as_sum(kept[0]).tangent(tangents, ())

    def fold(self, samples: Samples) -> tuple[Tensor, Tensor] | None:
        return None if self.sparse_grad else _fold_into_heads(self, samples, ("values", "dense"))

    def flops(self) -> int:
        return self._as_sum(None).flops()


@operator("sddmm")
class Sddmm(Operator):
    """For each entry, the dot product of its row of `a` with its column's row of `b`."""

    a: Tensor
    b: Tensor
    _: KW_ONLY
    winners: Tensor | None = None
    by_row: bool = True
    pattern: Segments

    linear_in = (("a",), ("b",))

    def run(self) -> Tensor:
        return _sddmm(self.a, self.b, self.winners, self.by_row, *as_stored(self.pattern))

    def run_into(self, out: Tensor, accumulate: bool) -> None:
        pattern = as_stored(self.pattern)
        _sddmm_into(out, accumulate, self.a, self.b, self.winners, self.by_row, *pattern)

    def fake(self) -> Tensor:
        return self.a.new_empty(self.pattern.nnz, *self.a.shape[1:-1])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        by_a = Spmm(grad, self.b, winners=self.winners, by_row=self.by_row, pattern=self.pattern)
        by_b = by_a.but(dense=self.a, by_row=not self.by_row, pattern=self.pattern.t())
        return {
            name: call.apply() for name, call in (("a", by_a), ("b", by_b)) if name in saved.needs
        }

    def fold(self, samples: Samples) -> Tensor | None:
        return _fold_into_heads(self, samples, ("a", "b"))

    def flops(self) -> int:
        return 2 * self.pattern.nnz * _row_size(self.b)


def reduce_products(
    values: Tensor | None, dense: Tensor, pooling: int, pattern: Segments
) -> Tensor:
    """Pools `values[e] * dense[column e]` over each row."""
    if pooling <= Pooling.MEAN:
        return Spmm(values, dense, pooling=pooling, pattern=pattern).apply()
    return SpmmExtreme(values, dense, minimum=pooling == Pooling.MIN, pattern=pattern).apply()[0]

"""Sparse x dense and sampled products. The derivatives of each are made of the two.

`winners`, from a maximum or minimum, lets an entry count only in the columns that it won. It has
a row for each of the pattern's rows if `by_row`, and for each of its columns otherwise.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import is_fake

from paddle_ops._core.autocast import cast_all
from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.function import Function, Saved
from paddle_ops._core.operator import Operator, is_plain, needs_derivative
from paddle_ops.segments.convert import coordinates, row_lengths
from paddle_ops.segments.group import group_rows
from paddle_ops.segments.layout import SEGMENTS, Pooling, Segments, row_count
from paddle_ops.segments.loop import segment_max_out
from paddle_ops.sparse.kernels import both_gradients, gather, multiply_into, sample_into


def _is_batched(x: Tensor) -> bool:
    transforms = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    return _functorch.TransformType.Vmap in transforms or _functorch.is_legacy_batchedtensor(x)


def _row_sparse_gradient(
    values: Tensor | None, grad: Tensor, winners: Tensor | None, pattern: Segments
) -> Tensor:
    """`pattern.T @ grad` as a sparse tensor, with a row per distinct column, never per entry."""
    if grad.is_meta or is_fake(grad) or _is_batched(grad):
        raise NotImplementedError(
            "the size of a sparse gradient depends on the data, so it cannot be batched, traced or "
            "computed on meta tensors; use sparse=False"
        )
    rows, columns = coordinates(*pattern)
    if (used := int(pattern.offsets[-1])) < pattern.nnz:  # Padding lies behind the last bag.
        rows, columns = rows[:used], columns[:used]
        values = None if values is None else values[:used]
    if values is None and winners is None:  # Nothing is looked up by position, so sort the rows.
        distinct, offsets, rows = group_rows(columns, pattern.minor, rows)
        order = None
    else:
        distinct, offsets, order = group_rows(columns, pattern.minor, None)
        rows = rows.index_select(0, order)
    touched = Segments(offsets, rows, order, grad.shape[0])
    merged = spmm(values, grad, winners, False, Pooling.SUM, False, *touched)
    shape = (pattern.minor, *grad.shape[1:])
    return torch.sparse_coo_tensor(
        distinct[None], merged, shape, is_coalesced=True, check_invariants=False
    )


def product_gradients(
    needs: Sequence[bool],
    values: Tensor | None,
    dense: Tensor,
    grad: Tensor,
    mask: tuple[Tensor | None, bool],
    sparse_grad: bool,
    pattern: Segments,
) -> tuple[Tensor | None, Tensor | None]:
    winners, by_row = mask
    if (
        values is not None
        and needs[0]
        and needs[1]
        and winners is None
        and not sparse_grad
        and is_plain(values, dense, grad)
        and not needs_derivative(values, dense, grad)
    ):
        return both_gradients(values, dense, grad, pattern)
    by_values = sddmm(grad, dense, *mask, *pattern) if needs[0] else None
    if not needs[1]:
        return by_values, None
    if sparse_grad:
        return by_values, _row_sparse_gradient(values, grad, winners, pattern)
    return by_values, spmm(values, grad, winners, not by_row, Pooling.SUM, False, *pattern.t())


class Spmm(Function):
    """`pattern @ dense`, or its mean over each row's entries."""

    schema = (
        "spmm(Tensor? values, Tensor dense, Tensor? winners, bool by_row, int pooling, "
        f"bool sparse_grad, {SEGMENTS}) -> Tensor"
    )
    linear_in = ((0,), (1,))

    @staticmethod
    def allocate(values: Tensor | None, dense: Tensor, *rest: Any) -> Tensor:
        _, *sizes = dense.shape
        return dense.new_empty(row_count(*rest[-5:]), *sizes)

    compute = staticmethod(multiply_into)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        values, dense, winners, by_row, pooling, sparse_grad, *fields = saved.args
        pattern, dtype = Segments(*fields), grad.dtype
        if pooling != Pooling.MEAN:
            return product_gradients(
                saved.needs, values, dense, grad, (winners, by_row), sparse_grad, pattern
            )
        # Each entry's share could underflow in half precision, and would be rounded twice.
        values, dense, grad = cast_all(accumulator_dtype(dtype), values, dense, grad)
        shares = grad / row_lengths(*pattern).clamp(min=1).view(-1, *[1] * (grad.dim() - 1))
        wide = product_gradients(
            saved.needs, values, dense, shares, (winners, by_row), sparse_grad, pattern
        )
        return cast_all(dtype, *wide)


class SpmmExtreme(Function):
    """The largest or smallest of each row's products, and the entries that they came from."""

    schema = (
        "spmm_extreme(Tensor? values, Tensor dense, bool minimum, bool sparse_grad, "
        f"{SEGMENTS}) -> (Tensor, Tensor)"
    )
    linear_in = ((0,), (1,))
    keeps_output = 1

    @staticmethod
    def allocate(*args: Any) -> tuple[Tensor, Tensor]:
        out = Spmm.allocate(*args)
        return out, torch.empty_like(out, dtype=torch.int32)

    @staticmethod
    def compute(
        out: tuple[Tensor, Tensor],
        values: Tensor | None,
        dense: Tensor,
        minimum: bool,
        _: bool,
        *pattern: Any,
    ) -> None:
        segment_max_out(*out, *gather(values, dense, pattern), minimum, 0.0)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        values, dense, _, sparse_grad, *pattern = saved.args
        return product_gradients(
            saved.needs, values, dense, grad, (saved.kept, True), sparse_grad, Segments(*pattern)
        )

    @classmethod
    def tangent(cls, args: list[Any], tangents: Sequence[Tensor | None], kept: Any) -> Tensor:
        return Spmm.tangent([*args[:2], kept, True, Pooling.SUM, *args[3:]], tangents, None)


class Sddmm(Function):
    """For each entry, the dot product of its row of `a` with its column's row of `b`."""

    schema = f"sddmm(Tensor a, Tensor b, Tensor? winners, bool by_row, {SEGMENTS}) -> Tensor"
    linear_in = ((0,), (1,))

    @staticmethod
    def allocate(
        a: Tensor,
        b: Tensor,
        winners: Tensor | None,
        by_row: bool,
        offsets: Tensor,
        indices: Tensor,
        *rest: Any,
    ) -> Tensor:
        _, *heads, _ = a.shape
        return a.new_empty(indices.shape[0], *heads)

    compute = staticmethod(sample_into)

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        a, b, winners, by_row, *fields = saved.args
        pattern, plain = Segments(*fields), (Pooling.SUM, False)
        return (
            spmm(grad, b, winners, by_row, *plain, *pattern) if saved.needs[0] else None,
            spmm(grad, a, winners, not by_row, *plain, *pattern.t()) if saved.needs[1] else None,
        )


spmm = Operator(Spmm)
spmm_extreme = Operator(SpmmExtreme)
sddmm = Operator(Sddmm)
for _operator in (spmm, spmm_extreme, sddmm):
    _operator.counts_flops(lambda _, dense, *rest: 2 * rest[-4][0] * math.prod(dense[1:]))


def reduce_products(
    values: Tensor | None, dense: Tensor, pooling: int, pattern: Segments, sparse_grad: bool = False
) -> Tensor:
    """Pools `values[e] * dense[column e]` over each row. `sparse_grad` is for dense's gradient."""
    if pooling <= Pooling.MEAN:
        return spmm(values, dense, None, True, pooling, sparse_grad, *pattern)
    return spmm_extreme(values, dense, pooling == Pooling.MIN, sparse_grad, *pattern)[0]

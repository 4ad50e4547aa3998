"""The product of any mix of dense and sparse operands."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from paddle_ops._core.autocast import cast_all, to_low_precision
from paddle_ops._core.checks import (
    accumulator_dtype,
    check_accumulate,
    check_device,
    check_floats,
    check_like,
    choose,
)
from paddle_ops._core.modes import refuse_derivatives
from paddle_ops._core.torch_private import is_any_autocast_enabled
from paddle_ops.segments.layout import Pooling, Segments, poolings
from paddle_ops.sparse.matrix import SparseMatrix, as_sparse
from paddle_ops.sparse.products import Spmm, reduce_products
from paddle_ops.sparse.sparse_product import sparse_product
from paddle_ops.sparse.transpose import transposed

_REDUCTIONS = poolings("sum", "mean", "max", "min")


def inner_size_error(left: int, right: int) -> ValueError:
    return ValueError(
        f"the inner sizes differ: after transposes, a has {left} columns and b has {right} rows"
    )


def _dense_product(a: Tensor, b: Tensor, out: Tensor | None, accumulate: bool) -> Tensor:
    if a.shape[-1] != b.shape[0]:
        raise inner_size_error(a.shape[-1], b.shape[0])
    if out is None:
        return a @ b
    refuse_derivatives("out=", out, a, b)
    check_like("out", out, a, (*a.shape[:-1], *b.shape[1:]))
    # Through a copy, since out may be an operand.
    if not accumulate:
        return out.copy_(a @ b)
    a, b = torch.atleast_2d(a), b if b.dim() == 2 else b[:, None]
    return out.copy_(torch.addmm(out.reshape(a.shape[0], b.shape[1]), a, b).view(out.shape))


def _sparse_by_sparse(left: SparseMatrix, right: SparseMatrix) -> SparseMatrix:
    if left.shape[1] != right.shape[0]:
        raise inner_size_error(left.shape[1], right.shape[0])
    check_device("b", right.pattern.offsets, left.device)
    a, b = to_low_precision(left.values, right.values)
    if a is None:
        a = torch.ones(left.nnz, dtype=None if b is None else b.dtype, device=left.device)
        (a,) = to_low_precision(a)
    b = a.new_ones(right.nnz) if b is None else b
    check_floats("a.values", a, (1, 2))
    check_like("b.values", b, a)
    if a.dim() != b.dim():  # Values without heads serve every head.
        heads = (a if a.dim() == 2 else b).shape[1]
        a, b = (x if x.dim() == 2 else x[:, None].expand(-1, heads) for x in (a, b))
    if a.shape[1:] != b.shape[1:]:
        raise ValueError(
            f"the head counts differ: the values have shapes {list(a.shape)} and {list(b.shape)}"
        )
    return SparseMatrix(*sparse_product(a, b, left.pattern, right.pattern))


def _refuse_values(values: Tensor, name: str, dense: Tensor) -> NoReturn:
    if values.dtype != dense.dtype:
        raise TypeError(
            f"{name} has dtype {dense.dtype}, "
            f"expected {values.dtype} like the sparse matrix's values"
        )
    raise ValueError(
        f"the head counts differ: values has shape {list(values.shape)} and {name} has "
        f"{list(dense.shape)}; expected [nnz, H] with [rows, H, N]"
    )


def _left_product(values: Tensor | None, dense: Tensor, pooling: int, pattern: Segments) -> Tensor:
    """`pattern @ dense` for checked operands."""
    dims = dense.ndim
    if dims == 2 or (values is not None and values.ndim == 2):
        return reduce_products(values, dense, pooling, pattern)
    rows = dense[:, None] if dims == 1 else dense.flatten(1)
    product = reduce_products(values, rows, pooling, pattern)
    return product.view(product.shape[0], *dense.shape[1:])


def _left_product_into(
    out: Tensor,
    accumulate: bool,
    values: Tensor | None,
    dense: Tensor,
    pooling: int,
    pattern: Segments,
) -> None:
    if dense.dim() == 1:
        out, dense = out[:, None], dense[:, None]
    if pooling <= Pooling.MEAN:
        has_heads = values is not None and values.dim() == 2
        dense = dense if has_heads else dense.flatten(1)
        shape = (out.shape[0], *dense.shape[1:])
        Spmm(values, dense, pooling=pooling, pattern=pattern).into(out, shape, accumulate)
    elif accumulate:
        values, dense = cast_all(accumulator_dtype(out.dtype), values, dense)  # To round only once.
        out.add_(_left_product(values, dense, pooling, pattern))
    else:
        out.copy_(_left_product(values, dense, pooling, pattern))


def matmul(
    a: Tensor | SparseMatrix,
    b: Tensor | SparseMatrix,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
    reduce: str = "sum",
) -> Any:
    """Computes `a @ b`, where either operand or both may be sparse.

    Args:
        a, b: `[M, K]` and `[K, N]` after the transposes. A dense operand may be a vector. With
            `values [nnz, H]` it has its heads in the middle, as in `[K, H, N]`, as has the result.
            Values `[nnz]` serve every head.
        out: receives the result, or with `accumulate` has it added.
        reduce: how the products of a sparse row's entries combine: "sum", "mean", "max" or "min".
            An empty row gives 0, NaN propagates, and a tie sends the gradient to the first entry.

    Returns:
        A dense `[M, N]`; or for two sparse operands, a sorted SparseMatrix without repeats.

    >>> m = SparseMatrix.csr([0, 2], [1, 0], None, (1, 2))
    >>> matmul(m, torch.tensor([[1.0], [10.0]]), reduce="mean")
    tensor([[5.5000]])
    """
    pooling = choose("reduce", reduce, _REDUCTIONS)
    if accumulate:
        check_accumulate(out, accumulate)
    left = a if isinstance(a, SparseMatrix) else as_sparse(a)
    right = None if isinstance(b, Tensor) and b.layout is torch.strided else as_sparse(b)
    dense: Any  # The operand that is not sparse, until it has been checked.
    if right is None and left is not None:
        matrix, name, dense, flip_sparse, flip_dense = left, "b", b, trans_a, trans_b
    elif left is None and right is not None:  # This is the transpose of sparse.T @ dense.T.
        matrix, name, dense, flip_sparse, flip_dense = right, "a", a, not trans_b, not trans_a
    elif left is not None and right is not None:
        if pooling != Pooling.SUM or out is not None:
            raise ValueError("two sparse operands only support reduce='sum', and no `out`")
        return _sparse_by_sparse(left.T if trans_a else left, right.T if trans_b else right)
    else:
        if pooling != Pooling.SUM:
            raise ValueError(f"reduce is {reduce!r}, but two dense operands only support 'sum'")
        x, y = to_low_precision(a, b)
        check_floats("a", x, (1, 2))
        check_floats("b", y, (1, 2))
        check_like("b", y, x)
        return _dense_product(x.t() if trans_a else x, y.t() if trans_b else y, out, accumulate)

    values, pattern = matrix.values, matrix.pattern.t() if flip_sparse else matrix.pattern
    if is_any_autocast_enabled():
        values, dense = to_low_precision(values, dense)
    check_floats(name, dense, (1, 2, 3))
    offsets, sizes = pattern.offsets, dense.shape
    check_device(name, dense, offsets.device)
    if values is not None and (
        values.dtype is not dense.dtype or (values.ndim == 2 and values.shape[1:] != sizes[1:-1])
    ):
        _refuse_values(values, name, dense)
    inner = offsets.shape[0] - 1 if pattern.transposed else pattern.minor
    dense_inner = sizes[-1 if flip_dense else 0]
    if inner != dense_inner:
        raise inner_size_error(*((dense_inner, inner) if left is None else (inner, dense_inner)))
    dense = transposed(dense) if flip_dense else dense
    if out is None:
        multiply = reduce_products if len(sizes) == 2 else _left_product
        result = multiply(values, dense, pooling, pattern)
        return transposed(result) if left is None else result
    shape = (pattern.shape[0], *dense.shape[1:])
    check_like("out", out, dense, shape[::-1] if left is None else shape)
    refuse_derivatives("out=", out, values, dense)
    target = out.transpose(0, -1) if left is None else out
    _left_product_into(target, accumulate, values, dense, pooling, pattern)
    return out

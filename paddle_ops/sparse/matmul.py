"""Paddle's Matrix::mul with a dense result: any mix of dense operands and one sparse one."""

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
from paddle_ops._core.modes import (
    refuse_derivatives,
)
from paddle_ops.segments.layout import Pooling, Segments, poolings
from paddle_ops.sparse.matrix import SparseMatrix, as_sparse
from paddle_ops.sparse.products import Spmm, reduce_products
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


def _check_values(values: Tensor, name: str, dense: Tensor) -> None:
    if values.dtype != dense.dtype:
        raise TypeError(
            f"{name} has dtype {dense.dtype}, "
            f"expected {values.dtype} like the sparse matrix's values"
        )
    has_heads = values.ndim == 2
    if has_heads != (dense.ndim == 3) or (has_heads and values.shape[1] != dense.shape[1]):
        raise ValueError(
            f"the head counts differ: values has shape {list(values.shape)} and {name} has "
            f"{list(dense.shape)}; expected [nnz] with [rows, N], or [nnz, H] with [rows, H, N]"
        )


def _left_product(
    values: Tensor | None,
    dense: Tensor,
    pooling: int,
    pattern: Segments,
    out: Tensor | None,
    accumulate: bool,
) -> Tensor:
    """`pattern @ dense` for checked operands."""
    if dense.dim() == 1:
        column = None if out is None else out[:, None]
        product = _left_product(values, dense[:, None], pooling, pattern, column, accumulate)
        return product.squeeze(1)
    if out is None:
        return reduce_products(values, dense, pooling, pattern)
    if pooling <= Pooling.MEAN:
        Spmm(values, dense, pooling=pooling, pattern=pattern).into(out, out.shape, accumulate)
        return out
    if not accumulate:
        return out.copy_(reduce_products(values, dense, pooling, pattern))
    values, dense = cast_all(accumulator_dtype(out.dtype), values, dense)  # To round only the sum.
    return out.add_(reduce_products(values, dense, pooling, pattern))


def matmul(
    a: Tensor | SparseMatrix,
    b: Tensor | SparseMatrix,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
    reduce: str = "sum",
) -> Tensor:
    """Computes `a @ b`, where at most one operand is sparse.

    Args:
        a, b: `[M, K]` and `[K, N]` after the transposes. A dense operand may be a vector. With
            `values [nnz, H]` it has its heads in the middle, as in `[K, H, N]`, as has the result.
        out: receives the result, or with `accumulate` has it added.
        reduce: how the products of a sparse row's entries combine: "sum", "mean", "max" or "min".
            An empty row gives 0, NaN propagates, and a tie sends the gradient to the first entry.

    Returns:
        A dense `[M, N]`.

    >>> m = SparseMatrix.csr([0, 2], [1, 0], None, (1, 2))
    >>> matmul(m, torch.tensor([[1.0], [10.0]]), reduce="mean")
    tensor([[5.5000]])
    """
    pooling = choose("reduce", reduce, _REDUCTIONS)
    if accumulate:
        check_accumulate(out, accumulate)
    left, right = as_sparse(a), as_sparse(b)
    matrix = right if left is None else left
    if left is not None and right is not None:
        raise TypeError(
            "sparse x sparse is not supported. Supported are dense x dense, sparse x dense and "
            "dense x sparse with matmul, and dense x dense on a sparse pattern with sampled_matmul."
        )
    if matrix is None:
        if pooling != Pooling.SUM:
            raise ValueError(f"reduce is {reduce!r}, but two dense operands only support 'sum'")
        x, y = to_low_precision(a, b)
        check_floats("a", x, (1, 2))
        check_floats("b", y, (1, 2))
        check_like("b", y, x)
        return _dense_product(x.t() if trans_a else x, y.t() if trans_b else y, out, accumulate)

    # dense @ sparse is the transpose of sparse.T @ dense.T.
    swapped = left is None
    name, flip_sparse, flip_dense = (
        ("a", not trans_b, not trans_a) if swapped else ("b", trans_a, trans_b)
    )
    values, dense = to_low_precision(matrix.values, a if swapped else b)
    pattern = matrix.pattern.t() if flip_sparse else matrix.pattern
    check_floats(name, dense, (1, 2, 3))
    check_device(name, dense, pattern.offsets.device)
    if values is not None:
        _check_values(values, name, dense)
    inner = pattern.offsets.shape[0] - 1 if pattern.transposed else pattern.minor
    dense_inner = dense.shape[-1 if flip_dense else 0]
    if inner != dense_inner:
        raise inner_size_error(*((dense_inner, inner) if swapped else (inner, dense_inner)))
    dense = transposed(dense) if flip_dense else dense
    if out is None:
        result = _left_product(values, dense, pooling, pattern, None, False)
        return transposed(result) if swapped else result
    shape = (pattern.shape[0], *dense.shape[1:])
    check_like("out", out, dense, shape[::-1] if swapped else shape)
    refuse_derivatives("out=", out, values, dense)
    _left_product(
        values, dense, pooling, pattern, out.transpose(0, -1) if swapped else out, accumulate
    )
    return out

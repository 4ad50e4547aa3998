"""Operators whose result is a sparse matrix on a given pattern."""

from torch import Tensor

from paddle_ops._core.autocast import to_low_precision, to_widest
from paddle_ops._core.checks import (
    as_int,
    check_accumulate,
    check_device,
    check_floats,
    check_like,
    check_shape,
)
from paddle_ops.segments.convert import without_empty_rows
from paddle_ops.segments.reduce import SegmentExpand
from paddle_ops.segments.softmax import SegmentSoftmax
from paddle_ops.sparse.matmul import inner_size_error
from paddle_ops.sparse.matrix import SparseMatrix, require_sparse, values_or_ones
from paddle_ops.sparse.products import Sddmm
from paddle_ops.sparse.transpose import transposed


def sampled_matmul(
    a: Tensor,
    b: Tensor,
    pattern: SparseMatrix | Tensor,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> SparseMatrix:
    """Computes `a @ b` only at the entries of `pattern`, whose own values are ignored.

    Args:
        a, b: `[M, K]` and `[K, N]` after the transposes; `trans_b=True` is the fast layout. With
            heads they are `[M, H, K]` and, given `trans_b=True`, `[N, H, K]`.
        pattern: `[M, N]`.
        out: a values tensor that receives the result, or with `accumulate` has it added.

    Returns:
        `pattern` with values `[nnz]`, or `[nnz, H]`.

    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> sampled_matmul(x, x, SparseMatrix.from_dense(torch.eye(2)), trans_b=True).values
    tensor([ 5., 25.])
    """
    layout = require_sparse("pattern", pattern).pattern
    a, b = to_low_precision(a, b)
    check_floats("a", a, (2, 3))
    check_like("b", b, a)
    check_device("a", a, layout.offsets.device)
    check_accumulate(out, accumulate)
    if a.dim() != b.dim() or a.shape[1:-1] != b.shape[1:-1]:
        raise ValueError(
            f"the head counts differ: a has shape {list(a.shape)} and b has {list(b.shape)}"
        )
    a, b = transposed(a) if trans_a else a, b if trans_b else transposed(b)
    if a.shape[-1] != b.shape[-1]:
        raise inner_size_error(a.shape[-1], b.shape[-1])
    if (a.shape[0], b.shape[0]) != layout.shape:
        raise ValueError(
            f"pattern has shape {layout.shape}, expected the product's, {(a.shape[0], b.shape[0])}"
        )
    if out is None:
        return SparseMatrix(layout, Sddmm(a, b, pattern=layout).apply())
    check_like("out", out, a, (layout.nnz, *a.shape[1:-1]))
    Sddmm(a, b, pattern=layout).into(out, out.shape, accumulate)
    return SparseMatrix(layout, out)


def sampled_add(u: Tensor, v: Tensor, pattern: SparseMatrix | Tensor) -> SparseMatrix:
    """Gives the entry at (i, j) the value `u[i] + v[j]`. The pattern's own values are ignored.

    Args:
        u, v: `[M]` and `[N]`, or `[M, H]` and `[N, H]`.
        pattern: `[M, N]`.

    Returns:
        `pattern` with values `[nnz]`, or `[nnz, H]`.

    >>> edges = SparseMatrix.coo([1, 0], [0, 1], None, (2, 2))
    >>> sampled_add(torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0]), edges).values
    tensor([12., 21.])
    """
    layout = require_sparse("pattern", pattern).pattern
    check_floats("u", u, (1, 2))
    check_floats("v", v, (1, 2))
    u, v = to_widest(u, v)
    if u.shape[1:] != v.shape[1:]:
        raise ValueError(
            f"the head counts differ: u has shape {list(u.shape)} and v has {list(v.shape)}"
        )
    check_device("u", u, layout.offsets.device)
    check_shape("u", u, (layout.shape[0], *u.shape[1:]))
    check_like("v", v, u, (layout.shape[1], *u.shape[1:]))
    first, second, by_rows = (v, u, layout.t()) if layout.transposed else (u, v, layout)
    sums = SegmentExpand(first, second, entries=layout.nnz, segments=by_rows)
    return SparseMatrix(layout, sums.apply())


def sparse_softmax(m: SparseMatrix | Tensor, dim: int = -1) -> SparseMatrix:
    """Normalises the stored entries of each row (`dim=-1` or 1) or column (`dim=0` or -2).

    Every head and every repeated entry counts on its own. A row of `-inf` gives zeros.

    >>> m = SparseMatrix.csr([0, 2, 3], [0, 1, 1], torch.tensor([1e4, 1e4, 2.0]), (2, 2))
    >>> sparse_softmax(m).values
    tensor([0.5000, 0.5000, 1.0000])
    """
    matrix = require_sparse("m", m)
    if as_int("dim", dim) not in (-2, -1, 0, 1):
        raise ValueError(f"dim is {dim}, expected -2, -1, 0 or 1")
    segments = matrix.pattern if dim % 2 else matrix.pattern.t()
    softmax = SegmentSoftmax(values_or_ones(matrix), without_empty_rows(segments))
    return SparseMatrix(matrix.pattern, softmax.apply())

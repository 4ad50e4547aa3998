"""Conversions between our patterns and dense, torch sparse and SciPy matrices."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import accumulator_dtype, check_floats
from paddle_ops.segments.layout import Segments
from paddle_ops.sparse.pattern import compressed_pattern, coordinate_pattern

SPARSE_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo)


def _indptr(sorted_rows: Tensor, height: int) -> Tensor:
    return torch.searchsorted(
        sorted_rows.contiguous(), torch.arange(height + 1, device=sorted_rows.device)
    )


def _compressed_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout == torch.sparse_csc:
        return tensor.ccol_indices(), tensor.row_indices()
    return tensor.crow_indices(), tensor.col_indices()


def parts_of_dense(dense: Tensor) -> tuple[Segments, Tensor]:
    check_floats("dense", dense, (2,))
    rows, columns = dense.nonzero(as_tuple=True)
    return compressed_pattern(_indptr(rows, dense.shape[0]), columns, dense.shape, False), dense[
        rows, columns
    ]


def parts_of_torch(tensor: Tensor) -> tuple[Segments, Tensor]:
    if not isinstance(tensor, Tensor) or tensor.layout not in SPARSE_LAYOUTS:
        got = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"expected a torch sparse tensor of layout CSR, CSC or COO, got {got}")
    if tensor.sparse_dim() != 2 or tensor.dim() - tensor.dense_dim() != 2:
        raise ValueError(
            f"the sparse tensor has shape {list(tensor.shape)}, "
            "expected two sparse dimensions and no batch"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "the torch sparse tensor requires grad, and torch's backward for it can allocate the "
            "dense matrix. Use SparseMatrix.from_torch(t.detach()).with_values(values) instead."
        )
    tensor, shape = tensor.detach(), tensor.shape[:2]
    if tensor.layout == torch.sparse_coo:
        rows, columns = tensor._indices()
        return coordinate_pattern(rows, columns, shape), tensor._values()
    by_columns = tensor.layout == torch.sparse_csc
    return compressed_pattern(*_compressed_parts(tensor), shape, by_columns), tensor.values()


def _copy_of(array: Any) -> Tensor:
    return torch.as_tensor(array.copy())  # torch's own copy refuses negative strides.


def parts_of_scipy(matrix: Any) -> tuple[Segments, Tensor]:
    if not hasattr(matrix, "tocoo"):
        raise TypeError(f"expected a SciPy sparse matrix or array, got {type(matrix).__name__}")
    if matrix.format in ("csr", "csc"):
        indices = _copy_of(matrix.indices[: matrix.nnz])
        pattern = compressed_pattern(
            _copy_of(matrix.indptr), indices, matrix.shape, matrix.format == "csc"
        )
    else:
        matrix = matrix.tocoo()
        pattern = coordinate_pattern(_copy_of(matrix.row), _copy_of(matrix.col), matrix.shape)
    values = _copy_of(matrix.data[: matrix.nnz])
    return pattern, values.to(torch.get_default_dtype()) if matrix.dtype.kind in "biu" else values


def torch_from_cells(
    cells: Tensor, values: Tensor, shape: tuple[int, int], by_columns: bool
) -> Tensor:
    """`cells` are sorted, distinct positions in the matrix, flattened as it is stored."""
    major, minor = shape[::-1] if by_columns else shape
    return torch.sparse_compressed_tensor(
        _indptr(cells // max(minor, 1), major),
        cells % max(minor, 1),
        values,
        (*shape, *values.shape[1:]),
        layout=torch.sparse_csc if by_columns else torch.sparse_csr,
        device=values.device,
        check_invariants=False,
    )


def scipy_from_torch(tensor: Tensor) -> Any:
    import scipy.sparse  # An optional dependency.

    if tensor.dim() != 2:
        raise ValueError(f"the matrix has {tensor.shape[2]} heads, which SciPy cannot hold")
    indptr, indices = _compressed_parts(tensor)
    values = tensor.values().to(accumulator_dtype(tensor.dtype))
    kind = scipy.sparse.csc_array if tensor.layout == torch.sparse_csc else scipy.sparse.csr_array
    return kind(
        tuple(x.cpu().numpy() for x in (values, indices, indptr)), shape=tuple(tensor.shape)
    )

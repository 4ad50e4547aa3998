"""Conversions between our patterns and dense, torch sparse and SciPy matrices."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import MAX_SIZE, accumulator_dtype, check_floats
from paddle_ops._core.modes import is_plain
from paddle_ops.segments.layout import Segments
from paddle_ops.sparse.arrays import value_tensor
from paddle_ops.sparse.pattern import (
    checked_shape,
    compressed_pattern,
    coordinate_pattern,
    offsets_of_sorted,
)

SPARSE_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo)


def _compressed_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout == torch.sparse_csc:
        return tensor.ccol_indices(), tensor.row_indices()
    return tensor.crow_indices(), tensor.col_indices()


def parts_of_dense(dense: Tensor) -> tuple[Segments, Tensor]:
    check_floats("dense", dense, (2,))
    shape, cells = checked_shape(dense.shape), dense.numel()
    if is_plain(dense) and cells > MAX_SIZE:
        # An expanded tensor has far more elements than memory, so each is counted only once.
        stored = dense.detach()[tuple(slice(None if step else 1) for step in dense.stride())]
        if (count := int(stored.count_nonzero()) * (cells // stored.numel())) > MAX_SIZE:
            raise ValueError(f"dense has {count} non-zero elements, but the limit is {MAX_SIZE}")
    rows, columns = dense.nonzero(as_tuple=True)
    pattern = compressed_pattern(offsets_of_sorted(rows, shape[0]), columns, shape, False)
    return pattern, dense[rows, columns]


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


def parts_of_scipy(matrix: Any) -> tuple[Segments, Tensor]:
    if not hasattr(matrix, "tocoo"):
        raise TypeError(f"expected a SciPy sparse matrix or array, got {type(matrix).__name__}")
    shape = checked_shape(matrix.shape)
    if matrix.format in ("csr", "csc"):
        indices = matrix.indices[: matrix.nnz]
        pattern = compressed_pattern(matrix.indptr, indices, shape, matrix.format == "csc")
    else:
        matrix = matrix.tocoo()
        pattern = coordinate_pattern(matrix.row, matrix.col, shape)
    return pattern, value_tensor(matrix.data[: pattern.nnz])


def torch_from_cells(
    cells: Tensor, values: Tensor, shape: tuple[int, int], by_columns: bool
) -> Tensor:
    """`cells` are sorted, distinct positions in the matrix, flattened as it is stored."""
    major, minor = shape[::-1] if by_columns else shape
    return torch.sparse_compressed_tensor(
        offsets_of_sorted(cells, major, minor),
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

"""Brings a parameter's gradient into the form that the update kernels read."""

import math

import torch
from torch import Tensor

from paddle_ops._core.checks import HALVES, accumulator_dtype, check_floats, check_like
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.rows.update import Terms
from paddle_ops.segments.checked import checked_indices


def _exact_terms(rows: Tensor, sums: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Repeats each row until its terms in `dtype` add up to its sum, which one could not hold."""
    largest = torch.finfo(dtype).max
    all_rows: list[Tensor] = []
    terms: list[Tensor] = []
    while not terms or len(rows):
        all_rows.append(rows)
        terms.append(sums.clamp(-largest, largest).where(sums.isfinite(), sums).to(dtype))
        rest = (sums - terms[-1]).nan_to_num(0)
        is_left = rest.flatten(1).any(1)
        rows, sums = rows[is_left], rest[is_left]
    return torch.cat(all_rows), torch.cat(terms)


def as_selected_rows(sparse: Tensor) -> SelectedRows:
    """The rows of a COO tensor. With several sparse dimensions, each row that has an entry."""
    if sparse.sparse_dim() <= 1:
        return SelectedRows.from_torch(sparse)
    indices, row_shape = sparse._indices(), sparse.shape[1 : sparse.sparse_dim()]
    rows, positions = indices[0].unique(return_inverse=True)
    for index, size in zip(indices[1:], row_shape):
        positions = positions * size + checked_indices(index, size, "indices", True, True)
    entries = SelectedRows(positions, sparse._values(), len(rows) * math.prod(row_shape))
    sums = entries.to(accumulator_dtype(sparse.dtype)).to_dense().view(len(rows), *sparse.shape[1:])
    if sparse.dtype in HALVES:
        rows, sums = _exact_terms(rows, sums, sparse.dtype)
    return SelectedRows(rows, sums, len(sparse))


def gradient_terms(param: Tensor, grad: Tensor) -> Terms:
    """On the CPU this checks the rows, so that a step can raise before it changes anything."""
    check_floats("the parameter", param)
    if grad.is_sparse:
        selected = as_selected_rows(grad)
        terms = Terms(selected.values, selected.rows)
        if grad.is_cpu:
            checked_indices(selected.rows, len(param), "rows", waits=False, wide=True)
    else:
        terms = Terms(torch.atleast_1d(grad))
    check_like("the gradient", terms.values, param, (len(terms.values), *param.shape[1:]))
    return terms

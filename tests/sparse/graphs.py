"""Edge lists, which the references take, and the same entries as a SparseMatrix."""

from typing import NamedTuple

import torch

from paddle_ops import SparseMatrix
from tests.support import CHUNK, offsets_of

FORMATS = ["csr", "csc", "coo"]


class Graph(NamedTuple):
    rows: torch.Tensor
    cols: torch.Tensor
    pattern: SparseMatrix

    @property
    def nnz(self):
        return len(self.rows)


def graph_of(rows, cols, shape, form, device):
    if form == "coo":
        return Graph(rows, cols, SparseMatrix.coo(rows.to(device), cols.to(device), None, shape))
    by_columns = form == "csc"
    order = (cols if by_columns else rows).argsort(stable=True)
    rows, cols = rows[order], cols[order]
    major, minor = (cols, rows) if by_columns else (rows, cols)
    indptr = offsets_of(major.bincount(minlength=shape[by_columns]).tolist(), device)
    return Graph(rows, cols, getattr(SparseMatrix, form)(indptr, minor.to(device), None, shape))


def small_graph(form, device, shape=(5, 7)):
    """Unsorted, with a repeated entry. Rows 0 and 4 and columns 3 and 6 are empty."""
    rows, cols = torch.tensor([[3, 1, 3, 2, 3, 1, 3, 3, 1, 3], [5, 4, 0, 2, 5, 0, 1, 4, 1, 2]])
    return graph_of(rows, cols, shape, form, device)


def hub_graph(form, device):
    """9 x 11, where row 2 and column 3 span several chunks, among short and empty ones."""
    long = 2 * CHUNK + 30
    rows = torch.cat([torch.full((long,), 2), torch.randint(1, 6, (long,)), torch.tensor([7])])
    cols = torch.cat([torch.randint(1, 8, (long,)), torch.full((long,), 3), torch.tensor([9])])
    order = torch.randperm(len(rows))
    return graph_of(rows[order], cols[order], (9, 11), form, device)

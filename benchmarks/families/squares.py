"""Sparse x sparse: the square of a matrix, pattern and values together.

torch need not sort the columns of each row, which spares it work that the others do.
"""

from collections.abc import Iterator

import torch
from scipy.sparse import csr_matrix
from torch import Tensor

import paddle_ops
from benchmarks import matrices, stock_products
from benchmarks.job import Job, Setup

MOST_TERMS = 30_000_000  # A real matrix whose square has more would time the allocator.


def _in_order(square: Tensor) -> Tensor:
    cells = stock_products.entry_rows(square).long() * len(square) + square.col_indices()
    return square.values()[cells.argsort()]


def _job(name: str, csr: Tensor) -> Job:
    matrix = paddle_ops.SparseMatrix.from_torch(csr)
    peers = {"torch.sparse": lambda: csr @ csr}
    if csr.is_cpu:
        parts = tuple(part.numpy() for part in stock_products.parts(csr)[::-1])
        same = csr_matrix(parts, csr.shape)

        def scipy() -> Tensor:
            square = same @ same
            square.sort_indices()
            return torch.from_numpy(square.data)

        peers["SciPy"] = scipy
    readers = {"torch.sparse": _in_order}
    return Job("sparse x sparse", name, lambda: matrix @ matrix, peers, readers=readers)


def _patterns(setup: Setup) -> Iterator[tuple[str, Tensor]]:
    nodes = setup.size(1 << 15, 1 << 18)
    yield "uniform", matrices.uniform(setup, nodes, 8 * nodes)
    nodes = setup.size(1 << 13, 1 << 14)
    yield "power-law", matrices.power_law(setup, nodes, 4 * nodes)
    for name, pattern in matrices.real(setup):
        lengths, columns = pattern.crow_indices().diff(), pattern.col_indices()
        if pattern.shape[0] == pattern.shape[1] and lengths[columns].sum() <= MOST_TERMS:
            yield name, pattern


def jobs(setup: Setup) -> Iterator[Job]:
    for name, pattern in _patterns(setup):
        yield _job(name, matrices.random_csr(setup, pattern))

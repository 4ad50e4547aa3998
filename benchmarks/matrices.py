"""Generated and real sparse patterns."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_matrix, load_npz
from torch import Tensor

from benchmarks.job import Setup

FEWEST_ENTRIES = 80_000  # Smaller products time the call rather than the kernel.


def power_law(nodes: int, edges: int) -> csr_matrix:
    rng = np.random.default_rng(0)
    skew = rng.permutation(np.arange(1, nodes + 1) ** -0.75)
    ends = rng.choice(nodes, (2, edges), p=skew / skew.sum())
    return csr_matrix((np.ones(edges), tuple(ends)), (nodes, nodes))


def pruned(setup: Setup, zeros: float) -> csr_matrix:
    side = setup.size(2048, 4096)
    return csr_matrix(np.random.default_rng(0).random((side, side)) >= zeros)


def generated(setup: Setup) -> Iterator[tuple[str, csr_matrix]]:
    yield "power-law", power_law(setup.size(1 << 15, 1 << 18), setup.size(1 << 19, 1 << 23))
    yield "pruned-90%", pruned(setup, 0.9)


def _read(path: Path) -> csr_matrix:
    with np.lib.npyio.NpzFile(path) as file:
        if "format" not in file and "indptr" in file:  # A bare pattern, as the examples take.
            parts = np.ones(len(file["indices"])), file["indices"], file["indptr"]
            matrix = csr_matrix(parts, tuple(file["shape"]))
        else:
            matrix = load_npz(path)
    if hasattr(matrix, "check_format"):  # SciPy's conversions trust the indices.
        matrix.check_format()
    pattern = csr_matrix(matrix)
    if pattern.nnz < FEWEST_ENTRIES:
        raise ValueError(f"it has {pattern.nnz:,} entries, expected at least {FEWEST_ENTRIES:,}")
    return pattern


@cache  # So that a run names each skipped file once.
def real(setup: Setup) -> list[tuple[str, csr_matrix]]:
    patterns = []
    for path in sorted(setup.data.rglob("*.npz")) if setup.data else ():
        try:
            patterns.append((path.stem, _read(path)))
        except Exception as error:  # Damage raises errors of many types.
            print(f"Skipping {path.name}: {error}")
    return patterns


def a_few(setup: Setup) -> Iterator[tuple[str, csr_matrix]]:
    """The generated patterns, and the real ones with the shortest and the longest rows."""
    yield from generated(setup)
    ranked = sorted(real(setup), key=lambda named: named[1].nnz / named[1].shape[0])
    yield from ranked[:1] + ranked[1:][-1:]


def random_csr(setup: Setup, pattern: csr_matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """A torch CSR tensor with int32 indices and random values."""
    pattern.sum_duplicates()
    indptr, indices = (
        torch.tensor(array, device=setup.device).int()
        for array in (pattern.indptr, pattern.indices)
    )
    values = setup.randn(pattern.nnz, dtype=dtype)
    return torch.sparse_csr_tensor(indptr, indices, values, pattern.shape)

"""Generated and real sparse patterns, as torch CSR tensors on the device that is timed."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_matrix, load_npz
from torch import Tensor

from benchmarks.job import Setup

FEWEST_ENTRIES = 80_000  # Smaller products time the call rather than the kernel.


def _from_cells(cells: Tensor, rows: int, columns: int) -> Tensor:
    """`cells` holds `row * columns + column` of each entry, sorted and without repeats."""
    starts = torch.arange(rows + 1, device=cells.device) * columns
    indptr, indices = torch.searchsorted(cells, starts, out_int32=True), (cells % columns).int()
    ones = torch.ones(len(cells), device=cells.device)
    return torch.sparse_csr_tensor(indptr, indices, ones, (rows, columns))


def power_law(setup: Setup, nodes: int, edges: int, *, symmetric: bool = False) -> Tensor:
    """At least `edges` distinct edges. The k-th most popular node is an end at odds k^-0.75."""
    draw = {"device": setup.device, "generator": torch.Generator(setup.device).manual_seed(0)}
    by_rank = torch.randperm(nodes, **draw)
    cells = by_rank[:0]
    while len(cells) < edges:
        count = max(edges - len(cells), edges // 100) // (1 + symmetric) + 1
        ranks = torch.rand(2, count, dtype=torch.float64, **draw).pow_(4).mul_(nodes).long()
        ends = by_rank[torch.cat([ranks, ranks.flip(0)], 1) if symmetric else ranks]
        cells = torch.cat([cells, ends[0] * nodes + ends[1]]).unique()
    return _from_cells(cells, nodes, nodes)


def uniform(setup: Setup, nodes: int, edges: int) -> Tensor:
    """Nearly `edges` edges, all equally likely."""
    generator = torch.Generator(setup.device).manual_seed(0)
    cells = torch.randint(nodes * nodes, (edges,), device=setup.device, generator=generator)
    return _from_cells(cells.unique(), nodes, nodes)


def pruned(setup: Setup, zeros: float) -> Tensor:
    side, generator = setup.size(2048, 4096), torch.Generator(setup.device).manual_seed(0)
    kept = torch.rand(side * side, device=setup.device, generator=generator) >= zeros
    return _from_cells(kept.nonzero()[:, 0], side, side)


def generated(setup: Setup) -> Iterator[tuple[str, Tensor]]:
    nodes, edges = setup.size(1 << 15, 1 << 18), setup.size(1 << 19, 1 << 23)
    yield "power-law", power_law(setup, nodes, edges)
    yield "pruned-90%", pruned(setup, 0.9)


def _read(path: Path, device: str) -> Tensor:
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
    entries = pattern.tocoo()
    cells = torch.tensor(entries.row.astype(np.int64) * pattern.shape[1] + entries.col)
    return _from_cells(cells.to(device).unique(), *pattern.shape)


@cache  # So that a run names each skipped file once.
def real(setup: Setup) -> list[tuple[str, Tensor]]:
    patterns = []
    for path in sorted(setup.data.rglob("*.npz")) if setup.data else ():
        try:
            patterns.append((path.stem, _read(path, setup.device)))
        except Exception as error:  # Damage raises errors of many types.
            print(f"Skipping {path.name}: {error}")
    return patterns


def a_few(setup: Setup) -> Iterator[tuple[str, Tensor]]:
    """The generated patterns, and the real ones with the shortest and the longest rows."""
    yield from generated(setup)
    ranked = sorted(real(setup), key=lambda named: len(named[1].values()) / named[1].shape[0])
    yield from ranked[:1] + ranked[1:][-1:]


def whole_graph(setup: Setup) -> Tensor:
    """For graph layers: on the CPU the Squirrel graph or one of its size, on CUDA a larger one."""
    found = dict(real(setup)) if setup.device == "cpu" else {}
    if "graph_squirrel" in found:
        return found["graph_squirrel"]
    nodes, edges = setup.size(5_000, 170_000), setup.size(400_000, 2_000_000)
    return power_law(setup, nodes, min(edges, nodes**2 // 8), symmetric=True)


def random_csr(setup: Setup, pattern: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The pattern with random values."""
    indptr, indices = pattern.crow_indices(), pattern.col_indices()
    values = setup.randn(len(indices), dtype=dtype)
    return torch.sparse_csr_tensor(indptr, indices, values, pattern.shape)

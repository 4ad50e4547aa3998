"""Graphs with labelled nodes: generated, or read from an `.npz` file."""

from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from examples.inputs import Archive
from paddle_ops import SparseMatrix, matmul


class Graph(NamedTuple):
    adjacency: SparseMatrix  # [nodes, nodes]
    features: SparseMatrix  # [nodes, F], each row scaled to an absolute sum of 1
    labels: Tensor  # [nodes]
    train: Tensor  # The node numbers of each part of the split.
    validation: Tensor
    test: Tensor

    def to(self, device: torch.device) -> "Graph":
        return Graph(*(part.to(device) for part in self))


def _row_normalized(m: SparseMatrix) -> SparseMatrix:
    sums = matmul(m.with_values(m.values.abs()), torch.ones(m.shape[1]))
    return m.with_values(m.values / sums.where(sums > 0, 1)[m.coordinates()[0]])


def generate_graph(nodes: int = 1000, classes: int = 5, words: int = 200) -> Graph:
    """Communities whose members tend to link to each other and to use the same words.

    >>> generate_graph().features.shape
    (1000, 200)
    """
    generator = torch.Generator().manual_seed(0)
    numbers = torch.arange(nodes)
    labels = numbers % classes

    def draw(choices: int, per_node: int, preference: float) -> tuple[Tensor, Tensor]:
        own_class = labels[:, None] == torch.arange(choices) % classes
        drawn = torch.multinomial(1 + preference * own_class, per_node, generator=generator)
        return numbers.repeat_interleave(per_node), drawn.flatten()

    ends = draw(nodes, 2, 15.0)
    adjacency = SparseMatrix.coo(torch.cat(ends), torch.cat(ends[::-1]), None, (nodes, nodes))
    rows, columns = draw(words, 10, 3.0)
    features = SparseMatrix.coo(rows, columns, torch.ones(len(rows)), (nodes, words))
    split = numbers.tensor_split([nodes // 10, nodes // 2])
    return Graph(adjacency, _row_normalized(features), labels, *split)


def _pattern(archive: Archive, prefix: str) -> SparseMatrix:
    shape = archive.ids(f"{prefix}shape", count=2).tolist()
    indptr, indices = archive.ids(f"{prefix}indptr"), archive.ids(f"{prefix}indices", shape[1])
    return SparseMatrix.csr(indptr, indices, None, shape)


def _undirected(archive: Archive, listed: SparseMatrix) -> SparseMatrix:
    """Each link once in each direction. The models add the self-loops."""
    nodes, (rows, columns) = listed.shape[0], listed.coordinates()
    is_link = rows != columns
    if "data" in archive.arrays:  # SciPy keeps an entry that was set to zero.
        is_link &= archive.numbers("data", len(rows)) != 0
    rows, columns = rows[is_link].long(), columns[is_link].long()
    keys = torch.cat([rows * nodes + columns, columns * nodes + rows]).unique()
    return SparseMatrix.coo(keys // nodes, keys % nodes, None, listed.shape)


def _node_numbers(archive: Archive, key: str, nodes: int) -> Tensor:
    array = archive.array(key)
    if array.shape == (nodes,) and np.isin(array, (0, 1)).all():
        if not array.any():
            raise ValueError(f"{key} is a mask that selects no node")
        return torch.from_numpy(np.flatnonzero(array))
    numbers = archive.ids(key, nodes)
    if len(repeated := (numbers.bincount() > 1).nonzero()):
        raise ValueError(
            f"{key} lists node {int(repeated[0])} more than once, expected distinct node numbers "
            f"or a mask of {nodes} zeros and ones"
        )
    return numbers


def _split(archive: Archive, nodes: int) -> list[Tensor]:
    parts = {
        key: _node_numbers(archive, key, nodes) for key in ("train_idx", "val_idx", "test_idx")
    }
    for (first, numbers), (second, others) in combinations(parts.items(), 2):
        if len(shared := numbers[torch.isin(numbers, others)]):
            raise ValueError(f"node {int(shared[0])} is in both {first} and {second}")
    return list(parts.values())


def load_graph(path: Path) -> Graph:
    """Reads an `.npz` file with these arrays.

    - `indptr`, `indices`, `shape`: the adjacency in CSR form. A link counts once and in both
      directions, however it is listed. If there is `data`, a zero is no link; weights are not used.
    - `feat_indptr`, `feat_indices`, `feat_data`, `feat_shape`: the features in CSR form.
    - `labels`: each node's class.
    - `train_idx`, `val_idx`, `test_idx`: node numbers or masks, with no node in two of them.
    """
    archive = Archive(path)
    adjacency, features = _pattern(archive, ""), _pattern(archive, "feat_")
    nodes = features.shape[0]
    if adjacency.shape != (nodes, nodes):
        raise ValueError(f"shape is {adjacency.shape}, but there are features for {nodes} nodes")
    values = archive.numbers("feat_data", features.nnz)
    return Graph(
        _undirected(archive, adjacency),
        _row_normalized(features.with_values(values)),
        archive.ids("labels", limit=nodes, count=nodes),
        *_split(archive, nodes),
    )

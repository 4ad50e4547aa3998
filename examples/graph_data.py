"""Graphs with labelled nodes: generated, or read from an `.npz` file."""

from pathlib import Path
from typing import NamedTuple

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


def load_graph(path: Path) -> Graph:
    """Reads an `.npz` file with these arrays.

    - `indptr`, `indices`, `shape`: the adjacency in CSR form, with each edge in both directions.
    - `feat_indptr`, `feat_indices`, `feat_data`, `feat_shape`: the features in CSR form.
    - `labels`, `train_idx`, `val_idx`, `test_idx`: each node's class, and the split.
    """
    archive = Archive(path)
    adjacency, features = _pattern(archive, ""), _pattern(archive, "feat_")
    nodes = features.shape[0]
    if adjacency.shape != (nodes, nodes):
        raise ValueError(f"shape is {adjacency.shape}, but there are features for {nodes} nodes")
    values = torch.from_numpy(archive.array("feat_data").astype("float32"))
    if not values.isfinite().all():
        raise ValueError("feat_data holds NaN or inf, expected finite numbers")
    return Graph(
        adjacency,
        _row_normalized(features.with_values(values)),
        archive.ids("labels", limit=nodes, count=nodes),
        *(archive.ids(f"{part}_idx", nodes) for part in ("train", "val", "test")),
    )

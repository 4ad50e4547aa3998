"""A two-layer GCN and a two-layer GAT, and the sparse matrices that they run on.

Both are called as `model(features, graph)`, with `features [nodes, F]` dense or a SparseMatrix and
`graph = model.prepare(adjacency)`. Row i of `adjacency` lists the nodes that node i listens to.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from paddle_ops import SparseMatrix, additive_attention, matmul

Features = Tensor | SparseMatrix


def with_self_loops(adjacency: SparseMatrix) -> SparseMatrix:
    """The pattern of `adjacency [nodes, nodes]` plus the diagonal, sorted and without repeats.

    >>> with_self_loops(SparseMatrix.coo([0, 0], [1, 0], None, (2, 2))).to_dense().tolist()
    [[1.0, 1.0], [0.0, 1.0]]
    """
    if adjacency.shape[0] != adjacency.shape[1]:
        raise ValueError(f"adjacency has shape {adjacency.shape}, expected a square matrix")
    return adjacency.with_values(None).with_self_loops().coalesce("max")


def normalized_adjacency(adjacency: SparseMatrix) -> SparseMatrix:
    """`with_self_loops`, with entry (i, j) worth `1 / sqrt(degree[i] * degree[j])`.

    >>> normalized_adjacency(SparseMatrix.coo([0, 1], [1, 0], None, (2, 2))).values
    tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """
    return with_self_loops(adjacency).normalized()


def feature_dropout(x: Features, rate: float, training: bool) -> Features:
    """Zeros stay zeros under dropout, so a sparse matrix needs it on its stored values only."""
    if isinstance(x, SparseMatrix):
        return x.with_values(F.dropout(x.values, rate, training))
    return F.dropout(x, rate, training)


def _glorot(*shape: int) -> Parameter:
    return Parameter(torch.nn.init.xavier_uniform_(torch.empty(shape)))


class GraphConvolution(torch.nn.Module):
    """`graph @ x @ weight + bias`: `[nodes, in_features]` to `[nodes, out_features]`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = _glorot(in_features, out_features)
        self.bias = Parameter(torch.zeros(out_features))

    def forward(self, x: Features, graph: SparseMatrix) -> Tensor:
        return matmul(graph, matmul(x, self.weight)) + self.bias


class GraphAttention(torch.nn.Module):
    """Attention over neighbours: `[nodes, in_features]` to `[nodes, heads * width]`."""

    def __init__(self, in_features: int, heads: int, width: int, dropout: float) -> None:
        super().__init__()
        self.weight = _glorot(in_features, heads * width)
        self.target, self.source = _glorot(heads, width), _glorot(heads, width)
        self.bias = Parameter(torch.zeros(heads * width))
        self.dropout = dropout

    def forward(self, x: Features, graph: SparseMatrix) -> Tensor:
        h = matmul(x, self.weight).unflatten(1, self.source.shape)
        target, source = (h * self.target).sum(2), (h * self.source).sum(2)
        rate = self.dropout if self.training else 0.0
        return additive_attention(target, source, h, graph, dropout_p=rate).flatten(1) + self.bias


class GCN(torch.nn.Module):
    """Kipf and Welling's network: `[nodes, in_features]` to logits `[nodes, classes]`."""

    prepare = staticmethod(normalized_adjacency)

    def __init__(
        self, in_features: int, classes: int, hidden: int = 16, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.first = GraphConvolution(in_features, hidden)
        self.second = GraphConvolution(hidden, classes)
        self.dropout = dropout

    def forward(self, x: Features, graph: SparseMatrix) -> Tensor:
        x = F.relu(self.first(feature_dropout(x, self.dropout, self.training), graph))
        return self.second(feature_dropout(x, self.dropout, self.training), graph)


class GAT(torch.nn.Module):
    """Velickovic et al.'s network: `[nodes, in_features]` to logits `[nodes, classes]`."""

    prepare = staticmethod(with_self_loops)

    def __init__(
        self, in_features: int, classes: int, hidden: int = 8, heads: int = 8, dropout: float = 0.6
    ) -> None:
        super().__init__()
        self.first = GraphAttention(in_features, heads, hidden, dropout)
        self.second = GraphAttention(heads * hidden, 1, classes, dropout)
        self.dropout = dropout

    def forward(self, x: Features, graph: SparseMatrix) -> Tensor:
        x = F.elu(self.first(feature_dropout(x, self.dropout, self.training), graph))
        return self.second(feature_dropout(x, self.dropout, self.training), graph)

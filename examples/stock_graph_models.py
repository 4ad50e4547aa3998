"""The networks of graph_models.py, built from torch_geometric's layers as they come.

Nothing here is written for `accelerate`: the models run the same with it and without it.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GATConv, GCNConv

from examples.graph_models import feature_dropout
from paddle_ops import SparseMatrix


class TwoLayers(Module):
    """Features `[nodes, in_features]` and `edge_index [2, edges]` to logits `[nodes, classes]`."""

    def __init__(
        self, first: Module, activation: Callable[[Tensor], Tensor], second: Module, dropout: float
    ) -> None:
        super().__init__()
        self.first, self.activation, self.second, self.dropout = first, activation, second, dropout

    @staticmethod
    def prepare(adjacency: SparseMatrix) -> Tensor:
        """The sources and the targets of the edges. The layers add the self-loops."""
        targets, sources = adjacency.coordinates()
        return torch.stack([sources, targets]).long()

    def forward(self, features: SparseMatrix, edge_index: Tensor) -> Tensor:
        x = feature_dropout(features, self.dropout, self.training).to_dense()
        x = self.activation(self.first(x, edge_index))
        return self.second(F.dropout(x, self.dropout, self.training), edge_index)


class StockGCN(TwoLayers):
    def __init__(
        self, in_features: int, classes: int, hidden: int = 16, dropout: float = 0.5
    ) -> None:
        super().__init__(GCNConv(in_features, hidden), F.relu, GCNConv(hidden, classes), dropout)


class StockGAT(TwoLayers):
    def __init__(
        self, in_features: int, classes: int, hidden: int = 8, heads: int = 8, dropout: float = 0.6
    ) -> None:
        first = GATConv(in_features, hidden, heads, dropout=dropout)
        super().__init__(first, F.elu, GATConv(heads * hidden, classes, dropout=dropout), dropout)

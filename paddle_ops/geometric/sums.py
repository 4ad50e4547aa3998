"""The layers whose messages are a neighbour's features, perhaps weighted or plus an edge's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from paddle_ops._core.autocast import cast_all, promoted
from paddle_ops._core.checks import FLOATS
from paddle_ops._core.modes import is_plain, needs_derivative
from paddle_ops.geometric.layer import Accelerated, is_dense, pair
from paddle_ops.segments.layout import POOLINGS, Segments
from paddle_ops.sparse.attention import aggregate
from paddle_ops.sparse.matrix import SparseMatrix
from paddle_ops.sparse.products import reduce_products

Weighted = tuple[Segments, Tensor | None]


class _Sums(Accelerated):
    def _edges(self, x: Any, edge_index: Tensor, weight: Any = None, size: Any = None) -> Weighted:
        graph, shape = self._graph(edge_index), self._shape(x, size)
        return graph.pattern(shape, self._targets, loops=False, ordered=weight is not None), weight

    def _gathered(self, x: Tensor, pattern: Segments, weight: Tensor | None) -> Tensor:
        if weight is not None and weight.dtype != x.dtype:
            weight, x = cast_all(torch.promote_types(weight.dtype, x.dtype), weight, x)
        return reduce_products(weight, x, POOLINGS[self._reduce], pattern)


class _Normalizing(_Sums):
    """Layers on one set of nodes, which may keep their first graph in `_cached_edge_index`."""

    def _declines_graph(self, x: Any, edge_index: Any, weight: Any, other: Any = None) -> bool:
        other = other if isinstance(x, Tensor) else "x is not one tensor"
        if isinstance(edge_index, Tensor) and self._cache() is not None:
            edge_index, weight = self._cache()
        return self._declines(x, edge_index, weight, other=other)

    def _cache(self) -> Any:
        return self.__dict__.get("_cached_edge_index") if self.normalize else None

    def _normalized(
        self, x: Tensor, edge_index: Tensor, weight: Any, improved: bool = False
    ) -> Weighted:
        """For a layer with the options `normalize`, `cached` and `add_self_loops`."""
        if not self.normalize:
            return self._edges(x, edge_index, weight)
        loops = self.add_self_loops
        if self.cached and self._cache() is None:  # In the stock form, which pickles hold.
            options = x.shape[0], improved, loops, self.flow, x.dtype
            self._cached_edge_index = gcn_norm(edge_index, weight, *options)
        if self._cache() is not None:
            return self._edges(x, *self._cache())
        fill = 2.0 if improved else 1.0
        return self._graph(edge_index).normalized(x, weight, self._targets, loops, fill)


class GCNConv(_Normalizing, gnn.GCNConv):
    OPTIONS = "in_channels out_channels improved cached add_self_loops normalize bias"

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if self._declines_graph(x, edge_index, edge_weight):
            return super().forward(x, edge_index, edge_weight)
        out = self._gathered(
            self.lin(x), *self._normalized(x, edge_index, edge_weight, self.improved)
        )
        return out if self.bias is None else out + self.bias


class APPNP(_Normalizing, gnn.APPNP):
    OPTIONS = "K alpha dropout cached add_self_loops normalize"

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        drops = self.training and self.dropout > 0
        lacks_weights = drops and not self.normalize and edge_weight is None
        other = "dropout needs weights" if lacks_weights else None
        if self._declines_graph(x, edge_index, edge_weight, other):
            return super().forward(x, edge_index, edge_weight)
        pattern, weight = self._normalized(x, edge_index, edge_weight)
        restart = self.alpha * x
        for _ in range(self.K):
            if drops and weight is not None:  # As in the stock layer, dropped edges stay dropped.
                weight = F.dropout(weight, self.dropout)
            x = self._gathered(x, pattern, weight) * (1 - self.alpha) + restart
        return x


class LGConv(_Normalizing, gnn.LGConv):
    OPTIONS = "normalize"

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if self._declines_graph(x, edge_index, edge_weight):
            return super().forward(x, edge_index, edge_weight)
        if not self.normalize:
            return self._gathered(x, *self._edges(x, edge_index, edge_weight))
        graph = self._graph(edge_index)
        return self._gathered(x, *graph.normalized(x, edge_weight, self._targets, False, 1.0))


class SGConv(_Sums, gnn.SGConv):
    OPTIONS = "in_channels out_channels K cached add_self_loops bias"

    _cached_x: Tensor | None

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        other = None if isinstance(x, Tensor) else "x is not one tensor"
        if self._cached_x is not None or self._declines(x, edge_index, edge_weight, other=other):
            return super().forward(x, edge_index, edge_weight)
        graph = self._graph(edge_index)
        edges = graph.normalized(x, edge_weight, self._targets, self.add_self_loops, 1.0)
        for _ in range(self.K):
            x = self._gathered(x, *edges)
        if self.cached and self.K > 0:
            self._cached_x = x
        return self.lin(x)


class SAGEConv(_Sums, gnn.SAGEConv):
    OPTIONS = "in_channels out_channels aggr normalize root_weight project bias"

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self._declines(x, edge_index, size=size):
            return super().forward(x, edge_index, size)
        sources, targets = pair(x)
        if self.project and hasattr(self, "lin"):
            sources = self.lin(sources).relu()
        out = self.lin_l(self._gathered(sources, *self._edges(x, edge_index, size=size)))
        if self.root_weight and targets is not None:
            out = out + self.lin_r(targets)
        return F.normalize(out, dim=-1) if self.normalize else out


class GraphConv(_Sums, gnn.GraphConv):
    OPTIONS = "in_channels out_channels aggr bias"

    def forward(
        self, x: Any, edge_index: Any, edge_weight: Tensor | None = None, size: Any = None
    ) -> Tensor:
        if self._declines(x, edge_index, edge_weight, size):
            return super().forward(x, edge_index, edge_weight, size)
        sources, targets = pair(x)
        out = self.lin_rel(self._gathered(sources, *self._edges(x, edge_index, edge_weight, size)))
        return out if targets is None else out + self.lin_root(targets)


class _Isomorphism(_Sums):
    def _combined(self, messages: Tensor, targets: Tensor | None) -> Tensor:
        if targets is None:
            return self.nn(messages)
        eps = self.eps
        is_number = is_plain(eps) and eps.is_cpu and eps.numel() == 1 and not needs_derivative(eps)
        if is_number and eps.dtype is messages.dtype:  # Saves backward a pass, or two if it is 0.
            return self.nn(messages.add(targets, alpha=1 + eps.item()))
        return self.nn(messages.addcmul(targets, 1 + eps))


class GINConv(_Isomorphism, gnn.GINConv):
    OPTIONS = "nn eps train_eps"

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self._declines(x, edge_index, size=size):
            return super().forward(x, edge_index, size)
        sources, targets = pair(x)
        messages = self._gathered(sources, *self._edges(x, edge_index, size=size))
        return self._combined(messages, targets)


class GINEConv(_Isomorphism, gnn.GINEConv):
    OPTIONS = "nn eps train_eps edge_dim"

    def _fits(self, edge_attr: Any, sources: Any, edge_index: Any) -> bool:
        if not (isinstance(sources, Tensor) and isinstance(edge_index, Tensor)):
            return True  # Those are declined with a reason of their own.
        if not is_dense(edge_attr, 2, FLOATS, sources):
            return False
        width = edge_attr.shape[1] if self.lin is None else getattr(self.lin, "out_channels", -1)
        return (edge_attr.shape[0], width) == (*edge_index.shape[-1:], *sources.shape[-1:])

    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Tensor:
        sources, targets = pair(x)
        fits = self._fits(edge_attr, sources, edge_index)
        other = None if fits else "edge_attr does not give each edge a row as wide as x"
        if self._declines(x, edge_index, size=size, other=other):
            return super().forward(x, edge_index, edge_attr, size)
        matrix = SparseMatrix(self._edges(x, edge_index, edge_attr, size)[0], None)
        messages = promoted(
            lambda *both: aggregate(matrix, *both, activation="relu", reduce=self._reduce),
            sources,
            edge_attr if self.lin is None else self.lin(edge_attr),
        )
        return self._combined(messages, targets)


LAYERS = GCNConv, APPNP, LGConv, SGConv, SAGEConv, GraphConv, GINConv, GINEConv

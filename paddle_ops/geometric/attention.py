"""The layers that weigh their neighbours by attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as gnn

from paddle_ops._core.autocast import promoted
from paddle_ops.geometric.layer import Accelerated, pair
from paddle_ops.sparse.attention import additive_attention, sparse_attention
from paddle_ops.sparse.attention.head_dots import head_dots
from paddle_ops.sparse.matrix import SparseMatrix

_SHARED = "in_channels out_channels heads concat dropout edge_dim bias"


class _Attention(Accelerated):
    REDUCTIONS = ("sum",)
    NODE_DIMS = (0,)

    def _declines_options(
        self, x: Any, edge_index: Any, edge_attr: Any, wants_weights: Any, size: Any = None
    ) -> bool:
        other = None
        if edge_attr is not None or (
            self.lin_edge is not None and isinstance(self, TransformerConv)
        ):
            other = "edge features in attention are not covered"
        elif wants_weights is not None:
            other = "return_attention_weights is not covered"
        elif pair(x)[1] is None and not isinstance(self, GATConv):
            other = "the targets have no features"
        return self._declines(x, edge_index, size=size, other=other)

    def _heads(self, linear: Any, x: Tensor) -> Tensor:
        return linear(x).view(-1, self.heads, self.out_channels)

    def _attended(
        self, attend: Callable[..., Tensor], operands: list[Tensor], edge_index: Tensor, loops: bool
    ) -> Tensor:
        """The first two operands have a row for each target and for each source."""
        graph, shape = self._graph(edge_index), (operands[0].shape[0], operands[1].shape[0])
        pattern = graph.pattern(shape, self._targets, loops=loops, ordered=False)
        dropout = self.dropout if self.training else 0.0
        attend = partial(attend, pattern=SparseMatrix(pattern, None), dropout_p=dropout)
        return promoted(attend, *operands)

    def _joined(self, heads: Tensor) -> Tensor:
        return heads.flatten(1) if self.concat else heads.mean(1)

    def _finished(self, heads: Tensor, targets: Tensor | None) -> Tensor:
        out = self._joined(heads)
        if self.res is not None and targets is not None:
            out = out + self.res(targets)
        return out if self.bias is None else out + self.bias


class GATConv(_Attention, gnn.GATConv):
    OPTIONS = f"{_SHARED} negative_slope add_self_loops fill_value residual"

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self._declines_options(x, edge_index, edge_attr, return_attention_weights, size):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        sources, targets = pair(x)
        is_shared = self.lin is not None
        value = self._heads(self.lin if is_shared else self.lin_src, sources)
        if is_shared and isinstance(x, Tensor):
            by_source, by_target = head_dots(value, self.att_src, self.att_dst)
        else:
            (by_source,) = head_dots(value, self.att_src)
            if targets is None:
                by_target = by_source.new_zeros(self._shape(x, size)[0], self.heads)
            else:
                projected = self._heads(self.lin if is_shared else self.lin_dst, targets)
                (by_target,) = head_dots(projected, self.att_dst)
        attend = partial(additive_attention, negative_slope=self.negative_slope)
        heads = self._attended(
            attend, [by_target, by_source, value], edge_index, self.add_self_loops
        )
        return self._finished(heads, targets)


class GATv2Conv(_Attention, gnn.GATv2Conv):
    OPTIONS = f"{GATConv.OPTIONS} share_weights"

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self._declines_options(x, edge_index, edge_attr, return_attention_weights):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        sources, targets = pair(x)
        left = self._heads(self.lin_l, sources)
        is_same = self.share_weights and isinstance(x, Tensor)
        right = left if is_same else self._heads(self.lin_r, targets)

        def attend(target: Tensor, source: Tensor, weight: Tensor, **options: Any) -> Tensor:
            slope = self.negative_slope
            return additive_attention(
                target, source, source, weight=weight, negative_slope=slope, **options
            )

        heads = self._attended(
            attend, [right, left, self.att.squeeze(0)], edge_index, self.add_self_loops
        )
        return self._finished(heads, targets)


class TransformerConv(_Attention, gnn.TransformerConv):
    OPTIONS = f"{_SHARED} beta root_weight"

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self._declines_options(x, edge_index, edge_attr, return_attention_weights):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        sources, targets = pair(x)
        query = self._heads(self.lin_query, targets)
        key, value = self._heads(self.lin_key, sources), self._heads(self.lin_value, sources)
        heads = self._attended(sparse_attention, [query, key, value], edge_index, False)
        if heads.is_cuda and torch.is_autocast_enabled("cuda") and heads.element_size() == 2:
            heads = heads.float()  # There autocast runs the stock layer's softmax in float32.
        out = self._joined(heads)
        if not self.root_weight:
            return out
        root = self.lin_skip(targets)
        if self.lin_beta is None:
            return out + root
        gate = self.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
        return gate * root + (1 - gate) * out


LAYERS = GATConv, GATv2Conv, TransformerConv

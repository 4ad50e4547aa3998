"""Layers. Those on sequences are called as `layer(x, offsets=None)`."""

from paddle_ops.nn import owners
from paddle_ops.nn.collection import EmbeddingBagCollection
from paddle_ops.nn.conv import PackedConv1d, RowConv, SequenceConv
from paddle_ops.nn.embedding_bag import EmbeddingBag
from paddle_ops.nn.sequence import AddPositionEncoding, ContextProjection, SequencePool
from paddle_ops.nn.sparse_linear import SparseLinear
from paddle_ops.nn.sparse_parameter import SparseParameter

__all__ = [
    "AddPositionEncoding",
    "ContextProjection",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "PackedConv1d",
    "RowConv",
    "SequenceConv",
    "SequencePool",
    "SparseLinear",
    "SparseParameter",
]

owners.watch()

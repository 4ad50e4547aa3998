"""Layers. Those on sequences are called as `layer(x, offsets=None)`."""

from paddle_ops.nn.conv import RowConv, SequenceConv
from paddle_ops.nn.embedding_bag import EmbeddingBag
from paddle_ops.nn.sequence import AddPositionEncoding, ContextProjection, SequencePool
from paddle_ops.nn.sparse_linear import SparseLinear

__all__ = [
    "AddPositionEncoding",
    "ContextProjection",
    "EmbeddingBag",
    "RowConv",
    "SequenceConv",
    "SequencePool",
    "SparseLinear",
]

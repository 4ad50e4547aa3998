"""Attention and messages along the entries of a pattern."""

from paddle_ops.sparse.attention.functions import additive_attention, aggregate, sparse_attention

__all__ = ["additive_attention", "aggregate", "sparse_attention"]

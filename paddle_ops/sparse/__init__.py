"""Sparse matrices and their products."""

from paddle_ops.sparse import tree  # noqa: F401 (registers SparseMatrix with torch)
from paddle_ops.sparse.bag import embedding_bag
from paddle_ops.sparse.matmul import matmul
from paddle_ops.sparse.matrix import SparseMatrix
from paddle_ops.sparse.sampled import sampled_add, sampled_matmul, sparse_softmax
from paddle_ops.sparse.scatter import scatter

__all__ = [
    "SparseMatrix",
    "embedding_bag",
    "matmul",
    "sampled_add",
    "sampled_matmul",
    "scatter",
    "sparse_softmax",
]

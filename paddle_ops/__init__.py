"""Fast PyTorch operators for packed sequences, sparse matrices and row-sparse gradients."""

from paddle_ops import distributed, nn, optim
from paddle_ops._core.build import describe_build
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.sequence.context_projection import (
    context_projection,
    context_projection_backward,
    context_projection_backward_data,
    context_projection_backward_weight,
)
from paddle_ops.sequence.conv import sequence_conv
from paddle_ops.sequence.lengths import lengths_to_offsets
from paddle_ops.sequence.pool import sequence_expand, sequence_pool, sequence_softmax
from paddle_ops.sequence.position_encoding import add_position_encoding
from paddle_ops.sequence.rearrange import sequence_pad, sequence_reverse, sequence_unpad
from paddle_ops.sequence.row_conv import row_conv
from paddle_ops.sparse.bag import embedding_bag
from paddle_ops.sparse.matmul import matmul
from paddle_ops.sparse.matrix import SparseMatrix
from paddle_ops.sparse.sampled import sampled_add, sampled_matmul, sparse_softmax

__all__ = [
    "SelectedRows",
    "SparseMatrix",
    "add_position_encoding",
    "context_projection",
    "context_projection_backward",
    "context_projection_backward_data",
    "context_projection_backward_weight",
    "describe_build",
    "distributed",
    "embedding_bag",
    "lengths_to_offsets",
    "matmul",
    "nn",
    "optim",
    "row_conv",
    "sampled_add",
    "sampled_matmul",
    "sequence_conv",
    "sequence_expand",
    "sequence_pad",
    "sequence_pool",
    "sequence_reverse",
    "sequence_softmax",
    "sequence_unpad",
    "sparse_softmax",
]

"""Fast PyTorch operators for packed sequences, sparse matrices and row-sparse gradients."""

import importlib
from types import ModuleType

from paddle_ops import distributed, nn, optim
from paddle_ops._core.build import describe_build
from paddle_ops.nn.models import load_sparsified, resize_for_checkpoint, sparsify, to_stock
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.sequence import (
    add_position_encoding,
    context_projection,
    context_projection_backward,
    context_projection_backward_data,
    context_projection_backward_weight,
    ids_to_offsets,
    lengths_to_offsets,
    offsets_to_ids,
    offsets_to_positions,
    packed_conv1d,
    positions_to_offsets,
    row_conv,
    sequence_concat,
    sequence_conv,
    sequence_expand,
    sequence_log_softmax,
    sequence_mask,
    sequence_pad,
    sequence_pool,
    sequence_reverse,
    sequence_select,
    sequence_slice,
    sequence_softmax,
    sequence_unpad,
)
from paddle_ops.sparse import (
    SparseMatrix,
    embedding_bag,
    matmul,
    sampled_add,
    sampled_matmul,
    scatter,
    sparse_softmax,
)
from paddle_ops.sparse.attention import additive_attention, aggregate, sparse_attention

__all__ = [
    "SelectedRows",
    "SparseMatrix",
    "add_position_encoding",
    "additive_attention",
    "aggregate",
    "context_projection",
    "context_projection_backward",
    "context_projection_backward_data",
    "context_projection_backward_weight",
    "describe_build",
    "distributed",
    "embedding_bag",
    "ids_to_offsets",
    "lengths_to_offsets",
    "load_sparsified",
    "matmul",
    "nn",
    "offsets_to_ids",
    "offsets_to_positions",
    "optim",
    "packed_conv1d",
    "positions_to_offsets",
    "resize_for_checkpoint",
    "row_conv",
    "sampled_add",
    "sampled_matmul",
    "scatter",
    "sequence_concat",
    "sequence_conv",
    "sequence_expand",
    "sequence_log_softmax",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reverse",
    "sequence_select",
    "sequence_slice",
    "sequence_softmax",
    "sequence_unpad",
    "sparse_attention",
    "sparse_softmax",
    "sparsify",
    "to_stock",
]


def __getattr__(name: str) -> ModuleType:
    if name == "geometric":  # It imports torch_geometric, which is optional and slow to load.
        return importlib.import_module("paddle_ops.geometric")
    raise AttributeError(f"module 'paddle_ops' has no attribute {name!r}")

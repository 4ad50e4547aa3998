"""Operators on batches of sequences."""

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

__all__ = [
    "add_position_encoding",
    "context_projection",
    "context_projection_backward",
    "context_projection_backward_data",
    "context_projection_backward_weight",
    "lengths_to_offsets",
    "row_conv",
    "sequence_conv",
    "sequence_expand",
    "sequence_pad",
    "sequence_pool",
    "sequence_reverse",
    "sequence_softmax",
    "sequence_unpad",
]

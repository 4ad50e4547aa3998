"""Operators on batches of sequences."""

from paddle_ops.sequence.context_projection import (
    context_projection,
    context_projection_backward,
    context_projection_backward_data,
    context_projection_backward_weight,
)
from paddle_ops.sequence.conv import sequence_conv
from paddle_ops.sequence.conv1d import packed_conv1d
from paddle_ops.sequence.lengths import lengths_to_offsets, sequence_mask
from paddle_ops.sequence.numbering import (
    ids_to_offsets,
    offsets_to_ids,
    offsets_to_positions,
    positions_to_offsets,
)
from paddle_ops.sequence.pool import (
    sequence_expand,
    sequence_log_softmax,
    sequence_pool,
    sequence_softmax,
)
from paddle_ops.sequence.position_encoding import add_position_encoding
from paddle_ops.sequence.rearrange import sequence_pad, sequence_reverse, sequence_unpad
from paddle_ops.sequence.regroup import sequence_concat, sequence_select, sequence_slice
from paddle_ops.sequence.row_conv import row_conv

__all__ = [
    "add_position_encoding",
    "context_projection",
    "context_projection_backward",
    "context_projection_backward_data",
    "context_projection_backward_weight",
    "ids_to_offsets",
    "lengths_to_offsets",
    "offsets_to_ids",
    "offsets_to_positions",
    "packed_conv1d",
    "positions_to_offsets",
    "row_conv",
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
]

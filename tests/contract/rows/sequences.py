"""Operators and layers on packed sequences."""

import torch
from torch.func import functional_call

import paddle_ops as ops
from tests import reference as ref
from tests.contract.case import BOTH, Row
from tests.contract.sample import TAPS

WINDOW = {"context_length": TAPS}


def _projection_gradients(windows, offsets):
    x = windows.new_zeros(len(windows), windows.shape[1] // TAPS, requires_grad=True)
    padding = x.new_zeros(TAPS - 1, x.shape[1], requires_grad=True)
    projected = ref.context_projection(x, offsets, -1, TAPS, padding)
    return torch.autograd.grad(projected, (x, padding), windows, create_graph=True)


def _padded_with(x, offsets, longest, row):
    outside = ref.sequence_pad(torch.zeros_like(x), offsets, longest, 1.0) == 1
    return torch.where(outside, row, ref.sequence_pad(x, offsets, longest))


def _pool(reduce):
    return Row(
        f"sequence_pool-{reduce}",
        lambda x, offsets: ops.sequence_pool(x, offsets, reduce=reduce, pad_value=1.5),
        lambda x, offsets: ref.sequence_pool(x, offsets, reduce, 1.5),
        rounds=reduce == "sqrt",
    )


def _size_is_read(name):
    return {
        "waits": True,
        "refuses": {"meta": f"no data to find `{name}`", "vmap over indices": r"\.item\(\)"},
    }


CONV = {
    "flops": lambda total, width, height: 2 * total * TAPS * width * height,
    "lowered": True,
    "library_on": ("cuda",),
    "least_width": 1,  # The weight's shape tells the window's length only for a positive width.
}
ROW_CONV = {"flops": lambda total, width: 2 * total * TAPS * width, "lowered": True}

# fmt: off
ROWS = [
    Row("context_projection",
        lambda x, offsets, padding, **out:
            ops.context_projection(x, offsets, padding_weight=padding, **WINDOW, **out),
        lambda x, offsets, padding: ref.context_projection(x, offsets, -1, TAPS, padding)),
    Row("context_projection-dense",
        lambda padded, **out: ops.context_projection(padded, context_start=1, **WINDOW, **out),
        lambda padded, even_offsets, count, longest, width:
            ref.context_projection(padded.flatten(0, 1), even_offsets, 1, TAPS)
            .view(count, longest, TAPS * width)),
    Row("context_projection_backward_data",
        lambda windows, offsets, **out:
            ops.context_projection_backward_data(windows, offsets, **WINDOW, **out),
        lambda windows, offsets: _projection_gradients(windows, offsets)[0]),
    Row("context_projection_backward_weight",
        lambda windows, offsets, **out:
            ops.context_projection_backward_weight(windows, offsets, **WINDOW, **out),
        lambda windows, offsets: _projection_gradients(windows, offsets)[1]),
    Row("context_projection_backward",
        lambda windows, offsets:
            torch.cat(ops.context_projection_backward(windows, offsets, **WINDOW)),
        lambda windows, offsets: torch.cat(_projection_gradients(windows, offsets))),
    Row("add_position_encoding",
        lambda even, offsets, starts:
            ops.add_position_encoding(even, offsets, start=starts, interleaved=True),
        lambda even, offsets, starts:
            ref.position_encoding(even, offsets, start=starts, interleaved=True),
        rounds=True),
    Row("sequence_conv",
        lambda x, offsets, filters, per_id, padding:
            ops.sequence_conv(x, offsets, filters, per_id, padding_weight=padding),
        lambda x, offsets, filters, per_id, padding:
            ref.sequence_conv(x, offsets, filters, per_id, -1, padding),
        **CONV),
    Row("row_conv",
        lambda x, offsets, taps: ops.row_conv(x, offsets, taps, context_start=-2),
        lambda x, offsets, taps: ref.row_conv(x, offsets, taps, None, -2),
        **ROW_CONV),
    *map(_pool, ["sqrt", "max", "last"]),
    Row("sequence_softmax",
        lambda x, offsets: ops.sequence_softmax(x, offsets),
        lambda x, offsets: ref.sequence_softmax(x, offsets),
        rounds=True),
    Row("sequence_reverse",
        lambda x, offsets: ops.sequence_reverse(x, offsets),
        lambda x, offsets: ref.sequence_reverse(x, offsets)),
    Row("lengths_to_offsets",
        lambda values, lengths: ops.sequence_pool(values, ops.lengths_to_offsets(lengths)),
        lambda values, offsets: ref.sequence_pool(values, offsets, "sum")),
    Row("sequence_expand",
        lambda pooled, offsets, total: ops.sequence_expand(pooled, offsets, total=total),
        lambda pooled, offsets: ref.sequence_expand(pooled, offsets)),
    Row("sequence_expand-no_total",
        lambda pooled, offsets: ops.sequence_expand(pooled, offsets),
        lambda pooled, offsets: ref.sequence_expand(pooled, offsets),
        **_size_is_read("total")),
    Row("sequence_pad",
        lambda x, offsets, longest, per_column:
            ops.sequence_pad(x, offsets, pad_value=per_column, length=longest + 1)[0],
        lambda x, offsets, longest, per_column: _padded_with(x, offsets, longest + 1, per_column),
        library_on=BOTH),
    Row("sequence_pad-no_length",
        lambda x, offsets: ops.sequence_pad(x, offsets, pad_value=1.5)[0],
        lambda x, offsets, longest: ref.sequence_pad(x, offsets, longest, 1.5),
        **_size_is_read("length")),
    Row("sequence_unpad",
        lambda padded, lengths, total: ops.sequence_unpad(padded, lengths, total=total)[0],
        lambda padded, lengths: ref.sequence_unpad(padded, lengths)),
    Row("sequence_unpad-no_total",
        lambda padded, lengths: ops.sequence_unpad(padded, lengths)[0],
        lambda padded, lengths: ref.sequence_unpad(padded, lengths),
        **_size_is_read("total")),
    Row("ContextProjection",
        lambda projection_layer, x, offsets, padding:
            functional_call(projection_layer, {"padding_weight": padding}, (x, offsets)),
        lambda x, offsets, padding: ref.context_projection(x, offsets, -2, TAPS, padding)),
    Row("AddPositionEncoding",
        lambda encoding_layer, even, offsets: encoding_layer(even, offsets, start=3),
        lambda even, offsets: ref.position_encoding(even, offsets, 0.5, 2.0, 3),
        rounds=True),
    Row("SequencePool-dense",
        lambda pool_layer, padded: pool_layer(padded),
        lambda padded, even_offsets:
            ref.sequence_pool(padded.flatten(0, 1), even_offsets, "min", 1.5)),
    Row("SequenceConv",
        lambda conv_layer, x, offsets, filters, per_id:
            functional_call(conv_layer, {"weight": filters, "bias": per_id}, (x, offsets)),
        lambda x, offsets, filters, per_id: ref.sequence_conv(x, offsets, filters, per_id, -1),
        **CONV),
    Row("RowConv",
        lambda row_conv_layer, x, offsets, taps, per_column:
            functional_call(row_conv_layer, {"weight": taps, "bias": per_column}, (x, offsets)),
        lambda x, offsets, taps, per_column: ref.row_conv(x, offsets, taps, per_column, 0),
        **ROW_CONV),
]
# fmt: on

"""Operators and layers on packed sequences."""

import torch
from torch.func import functional_call

import paddle_ops as ops
from tests import reference as ref
from tests.contract.case import BOTH, Row
from tests.contract.sample import (
    ENTRY_CALLS,
    HARMLESS_INTEGERS,
    OPERAND_SHAPES,
    OTHER_INPUTS,
    SIZE_ARGUMENTS,
    TAPS,
)
from tests.support import EMULATED

WINDOW = {"context_length": TAPS}
STRIDED = {"stride": 2, "padding": (1, 1)}

OPERAND_SHAPES.update(
    kernels=lambda s: (s.height, s.width, TAPS),
    paired_kernels=lambda s: (2 * s.height, s.width, TAPS),
    states=lambda s: (s.count, TAPS - 1, s.width),
    other_x=lambda s: (s.total, s.width),
)
OTHER_INPUTS.update(
    packed_layer=lambda s: ops.nn.PackedConv1d(s.width, s.height, TAPS, padding=2, dilation=2),
    silu_layer=lambda s: ops.nn.RowConv(s.width, TAPS, 1 - TAPS, activation="silu"),
    positions=lambda s: torch.arange(s.total) - s.offsets[s.rows],
    real_rows=lambda s: s.lengths,
    left_padded=lambda s: (torch.arange(s.longest).flip(0) < s.lengths[:, None]).long(),
)
SIZE_ARGUMENTS.add("rows")
if EMULATED:  # CUDA allocates these rows before a kernel can compare them with the offsets.
    SIZE_ARGUMENTS.update(("total", "entries"))
HARMLESS_INTEGERS.add("repeated")


def _conv_arguments(s, transposed=False):
    cuts = s.offsets, ops.lengths_to_offsets((s.lengths + 1) // 2)
    source, result = cuts[::-1] if transposed else cuts
    x = s["x"][: source[-1]]
    return [x, None, source, result, int(result[-1]), -1, TAPS, 2, 1, transposed]


def _with_padding(s):
    return [s["x"], s["padding"], s.offsets, s.offsets, s.total, -1, TAPS, 1, 1, False]


ENTRY_CALLS.update(
    insert_gaps=lambda s: [[*_conv_arguments(s), 1, 25], [*_with_padding(s), 2, 25]],
    remove_gaps=lambda s: [
        [s.floats("gapped", (25, s.width)), s.offsets, s.total, *_conv_arguments(s)[3:9], 1]
    ],
    conv_windows=lambda s: [[*_conv_arguments(s, True), 1, 4], [*_with_padding(s), 0, s.total]],
)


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
        rounds=reduce not in ("max", "last"),
        only_moves=reduce == "last",
    )


def _size_is_read(name):
    return {
        "waits": True,
        "refuses": {"meta": f"no data to find `{name}`", "vmap over indices": r"\.item\(\)"},
    }


def _ids_refused():
    """The number of sequences is read from the data, which the caller cannot pass."""
    return {
        "waits": True,
        "refuses": {"meta": "no data to find", "vmap over indices": r"\.item\(\)"},
    }


def _sliced_tails(x, offsets):
    """Each sequence without its first row."""
    start = (offsets.diff() != 0).long()
    return ops.sequence_slice(x, offsets, start, offsets.diff() - start)[0]


def _tails(x, offsets):
    return torch.cat([x[:0], *(s[1:] for s in x.split(offsets.diff().tolist() or 1))])


def _joined(x, other, offsets):
    sizes = offsets.diff().tolist() or 1
    return torch.cat(
        [x[:0], *(s for pair in zip(x.split(sizes), other.split(sizes)) for s in pair)]
    )


def _where_odd(numbers, values):
    return values.where(numbers.to(values.device, non_blocking=True) % 2 == 1, 0)


def _thirds(x, device):
    return torch.arange(x.shape[0], device=device) % 3 != 1


def _silu(x):
    return x * x.sigmoid()


def _flat(results):
    return torch.cat([x.flatten() for x in results])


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
    *map(_pool, ["sqrt", "max", "last", "std", "logsumexp"]),
    Row("sequence_softmax",
        lambda x, offsets: ops.sequence_softmax(x, offsets),
        lambda x, offsets: ref.sequence_softmax(x, offsets),
        rounds=True),
    Row("sequence_reverse",
        lambda x, offsets: ops.sequence_reverse(x, offsets),
        lambda x, offsets: ref.sequence_reverse(x, offsets),
        only_moves=True),
    Row("lengths_to_offsets",
        lambda values, lengths: ops.sequence_pool(values, ops.lengths_to_offsets(lengths)),
        lambda values, offsets: ref.sequence_pool(values, offsets, "sum")),
    Row("sequence_expand",
        lambda pooled, offsets, total: ops.sequence_expand(pooled, offsets, total=total),
        lambda pooled, offsets: ref.sequence_expand(pooled, offsets),
        only_moves=True),
    Row("sequence_expand-no_total",
        lambda pooled, offsets: ops.sequence_expand(pooled, offsets),
        lambda pooled, offsets: ref.sequence_expand(pooled, offsets),
        only_moves=True, **_size_is_read("total")),
    Row("sequence_pad",
        lambda x, offsets, longest, per_column:
            ops.sequence_pad(x, offsets, pad_value=per_column, length=longest + 1)[0],
        lambda x, offsets, longest, per_column: _padded_with(x, offsets, longest + 1, per_column),
        library_on=BOTH, only_moves=True),
    Row("sequence_pad-no_length",
        lambda x, offsets: ops.sequence_pad(x, offsets, pad_value=1.5)[0],
        lambda x, offsets, longest: ref.sequence_pad(x, offsets, longest, 1.5),
        only_moves=True, **_size_is_read("length")),
    Row("sequence_unpad",
        lambda padded, lengths, total: ops.sequence_unpad(padded, lengths, total=total)[0],
        lambda padded, lengths: ref.sequence_unpad(padded, lengths),
        only_moves=True),
    Row("sequence_unpad-no_total",
        lambda padded, lengths: ops.sequence_unpad(padded, lengths)[0],
        lambda padded, lengths: ref.sequence_unpad(padded, lengths),
        only_moves=True, **_size_is_read("total")),
    Row("packed_conv1d",
        lambda x, offsets, kernels, per_id:
            ops.packed_conv1d(x, offsets, kernels, per_id, **STRIDED)[0],
        lambda x, offsets, kernels, per_id:
            torch.cat(ref.conv1d(x, offsets, kernels, per_id, **STRIDED)),
        **CONV | _size_is_read("total") | {"flops": lambda lengths, width, height:
            2 * int(((lengths + 1) // 2).sum()) * TAPS * width * height}),
    Row("packed_conv1d-groups",
        lambda even, offsets, paired_kernels:
            ops.packed_conv1d(even, offsets, paired_kernels, padding="causal", groups=2)[0],
        lambda even, offsets, paired_kernels:
            torch.cat(ref.conv1d(even, offsets, paired_kernels, None, (2, 0), groups=2)),
        **CONV | {"library_on": BOTH,
                  "flops": lambda total, width, height: 4 * total * TAPS * width * height}),
    Row("row_conv-states",
        lambda x, offsets, taps, states: _flat(ops.row_conv(
            x, offsets, taps, context_start=-2, initial_state=states, return_final_state=True)),
        lambda x, offsets, taps, states: _flat(ref.row_conv_from(states, x, offsets, taps, None)),
        rounds=True, **ROW_CONV),
    Row("row_conv-silu_from_states",
        lambda x, offsets, taps, states: ops.row_conv(
            x, offsets, taps, context_start=-2, initial_state=states, activation="silu"),
        lambda x, offsets, taps, states:
            _silu(ref.row_conv_from(states, x, offsets, taps, None)[0]),
        rounds=True, **ROW_CONV),
    Row("sequence_log_softmax",
        lambda x, offsets: ops.sequence_log_softmax(x, offsets),
        lambda x, offsets: ref.sequence_log_softmax(x, offsets),
        rounds=True),
    Row("sequence_concat",
        lambda x, other_x, offsets: ops.sequence_concat([(x, offsets), (other_x, offsets)])[0],
        lambda x, other_x, offsets: _joined(x, other_x, offsets),
        only_moves=True, refuses={"mixed precision": "has dtype"}),
    Row("sequence_slice",
        _sliced_tails,
        _tails,
        only_moves=True, **_size_is_read("total")),
    Row("sequence_select",
        lambda x, offsets: ops.sequence_select(x, offsets, _thirds(x, offsets.device))[0],
        lambda x: x[_thirds(x, "cpu")],
        only_moves=True, **_size_is_read("total")),
    Row("sequence_unpad-mask",
        lambda padded, left_padded, total:
            ops.sequence_unpad(padded, mask=left_padded, total=total)[0],
        lambda padded, left_padded: padded[left_padded.bool()],
        only_moves=True),
    Row("sequence_mask",
        lambda padded, real_rows, longest:
            _where_odd(ops.sequence_mask(real_rows, length=longest)[..., None].long(), padded),
        lambda padded, lengths, longest:
            padded.where((torch.arange(longest) < lengths[:, None])[..., None], 0),
        only_moves=True),
    Row("ids_to_offsets",
        lambda x, rows, count: ops.sequence_pool(x, ops.ids_to_offsets(rows, count=count)),
        lambda x, offsets: ref.sequence_pool(x, offsets, "sum")),
    Row("positions_to_offsets",
        lambda x, positions: ops.sequence_reverse(x, ops.positions_to_offsets(positions)),
        lambda x, offsets: ref.sequence_reverse(x, offsets),
        only_moves=True, **_ids_refused()),
    Row("offsets_to_ids",
        lambda values, offsets, total: _where_odd(ops.offsets_to_ids(offsets, total=total), values),
        lambda values, rows: _where_odd(rows, values),
        only_moves=True),
    Row("offsets_to_positions",
        lambda values, offsets, total:
            _where_odd(ops.offsets_to_positions(offsets, total=total), values),
        lambda values, positions: _where_odd(positions, values),
        only_moves=True),
    Row("PackedConv1d",
        lambda packed_layer, x, offsets, kernels, per_id:
            functional_call(packed_layer, {"weight": kernels, "bias": per_id}, (x, offsets))[0],
        lambda x, offsets, kernels, per_id:
            torch.cat(ref.conv1d(x, offsets, kernels, per_id, (2, 2), dilation=2)),
        **CONV),
    Row("RowConv-silu",
        lambda silu_layer, x, offsets, taps, per_column:
            functional_call(silu_layer, {"weight": taps, "bias": per_column}, (x, offsets)),
        lambda x, offsets, taps, per_column: _silu(ref.row_conv(x, offsets, taps, per_column, -2)),
        rounds=True, **ROW_CONV),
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

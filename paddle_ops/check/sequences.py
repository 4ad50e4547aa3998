"""The checks of the operators on sequences."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops as po
from paddle_ops.check import plain
from paddle_ops.check.case import Case, accumulated, added
from paddle_ops.check.sample import TAPS, Sample

WIDE = 1024  # Rows of so many pairs of columns get their sinusoids in another way.
WINDOW: dict[str, Any] = {"context_length": TAPS}


def _pooling(reduce: str) -> Case:
    return Case(
        f"sequence_pool {reduce}",
        lambda s: po.sequence_pool(s.x, s.offsets, reduce=reduce),
        lambda s: plain.pool(s, s.x, reduce),
    )


def _conv1d(name: str, outputs: int, **options: Any) -> Case:
    def operands(s: Sample) -> tuple[Tensor, Tensor]:
        inputs = 2 * s.width // options.get("groups", 1)
        return s.input("weight", outputs, inputs, TAPS), s.input("bias", outputs)

    def ours(s: Sample) -> Tensor:
        return po.packed_conv1d(s.even, s.offsets, *operands(s), **options)[0]

    def stock(s: Sample) -> Tensor:
        def convolve(rows: Tensor) -> Tensor:
            if len(rows) == 0:
                return convolve(F.pad(rows, (0, 0, 0, 1)))[:0]
            return F.conv1d(rows.T, *operands(s), **options).T

        return plain.each(s, s.even, convolve)

    return Case(f"packed_conv1d {name}", ours, stock)


def _causal(s: Sample, state: Tensor | None = None) -> Any:
    options: dict[str, Any] = {"initial_state": state, "return_final_state": state is not None}
    return po.row_conv(
        s.x, s.offsets, s.taps, s.per_column, context_start=1 - TAPS, activation="silu", **options
    )


def _plain_causal(s: Sample, state: Tensor) -> tuple[Tensor, Tensor]:
    joined = [torch.cat(pair) for pair in zip(state, s.x.split(s.sizes))]
    sums = [
        sum((rows[tap : tap + size] * s.taps[tap] for tap in range(TAPS)), s.per_column)
        for rows, size in zip(joined, s.sizes)
    ]
    return F.silu(torch.cat(sums)), torch.stack([rows[1 - TAPS :] for rows in joined])


def _row_conv(taps: int) -> Case:
    def of_one(s: Sample, rows: Tensor) -> Tensor:
        ahead = F.pad(rows, (0, 0, 0, taps)).unfold(0, taps, 1)[: len(rows)]
        return (ahead * s.input("taps", taps, s.width).T).sum(2)

    return Case(
        f"row_conv with {taps} taps",
        lambda s: po.row_conv(s.x, s.offsets, s.input("taps", taps, s.width)),
        lambda s: plain.each(s, s.x, lambda rows: of_one(s, rows)),
    )


def _very_wide(s: Sample) -> Tensor:
    return s.input("x", min(s.total, 3), 2 * (WIDE + s.width))


def _project(s: Sample, **out: Any) -> None:
    po.context_projection(s.x, s.offsets, **WINDOW, **out)


def _project_back(s: Sample, **out: Any) -> None:
    po.context_projection_backward_data(s.windows, s.offsets, **WINDOW, **out)


# fmt: off
CASES = [
    Case("context_projection",
         lambda s: po.context_projection(s.x, s.offsets, padding_weight=s.padding, **WINDOW),
         lambda s: plain.windows(s, s.x, 1, s.padding).flatten(1)),
    Case("context_projection_backward",
         lambda s: po.context_projection_backward(s.windows, s.offsets, **WINDOW),
         plain.window_gradients),
    Case("context_projection_backward_data",
         lambda s: po.context_projection_backward_data(s.windows, s.offsets, **WINDOW),
         lambda s: plain.window_gradients(s)[0]),
    Case("context_projection_backward_weight",
         lambda s: po.context_projection_backward_weight(s.windows, s.offsets, **WINDOW),
         lambda s: plain.window_gradients(s)[1]),
    Case("context_projection, accumulated",
         accumulated("windows", _project),
         added("windows", lambda s: plain.windows(s, s.x).flatten(1))),
    Case("context_projection_backward, accumulated",
         accumulated("x", _project_back),
         added("x", lambda s: plain.window_gradients(s)[0])),
    Case("sequence_conv",
         lambda s: po.sequence_conv(s.x, s.offsets, s.filters, s.per_id),
         lambda s: plain.windows(s, s.x).flatten(1) @ s.filters + s.per_id),
    Case("row_conv",
         lambda s: po.row_conv(s.x, s.offsets, s.taps, s.per_column),
         lambda s: (plain.windows(s, s.x, 0) * s.taps).sum(1) + s.per_column),
    Case("row_conv, filter's gradient alone",
         lambda s: po.row_conv(s.x.detach(), s.offsets, s.taps),
         lambda s: (plain.windows(s, s.x.detach(), 0) * s.taps).sum(1)),
    *map(_row_conv, [6, 11]),  # Filters of up to 4 and of up to 8 taps have kernels of their own.
    Case("row_conv silu",
         _causal,
         lambda s: _plain_causal(s, s.x.new_zeros(s.count, TAPS - 1, s.width))[0]),
    Case("row_conv silu with a state",
         lambda s: _causal(s, s.state),
         lambda s: _plain_causal(s, s.state)),
    _conv1d("strided and dilated", 8, padding=2, stride=2, dilation=2),
    # So many outputs that the long segments are worth a call to the CPU's library.
    _conv1d("grouped", 320, padding=1, groups=2),
    Case("add_position_encoding",
         lambda s: po.add_position_encoding(s.even, s.offsets, interleaved=True),
         lambda s: s.even + plain.sinusoids(s.positions, s.width)),
    Case("add_position_encoding of very wide rows",
         lambda s: po.add_position_encoding(_very_wide(s), s.offsets.clamp(max=3),
                                            interleaved=True),
         lambda s: _very_wide(s) + plain.sinusoids(s.positions[:3], WIDE + s.width)),
    *map(_pooling, plain.REDUCTIONS),
    Case("sequence_softmax",
         lambda s: po.sequence_softmax(s.x, s.offsets),
         lambda s: plain.softmax(s, s.x)),
    Case("sequence_log_softmax",
         lambda s: po.sequence_log_softmax(s.x, s.offsets),
         lambda s: plain.each(s, s.x, lambda rows: rows.log_softmax(0))),
    Case("sequence_expand",
         lambda s: po.sequence_expand(s.pooled, s.offsets),
         lambda s: s.pooled[s.rows]),
    Case("sequence_reverse",
         lambda s: po.sequence_reverse(s.x, s.offsets),
         lambda s: plain.each(s, s.x, torch.flipud)),
    Case("sequence_pad",
         lambda s: po.sequence_pad(s.x, s.offsets),
         lambda s: (plain.pad(s, s.x), s.lengths)),
    Case("sequence_unpad",
         lambda s: po.sequence_unpad(s.padded, s.lengths),
         lambda s: (s.padded[s.rows, s.positions], s.offsets)),
    Case("lengths_to_offsets", lambda s: po.lengths_to_offsets(s.lengths), lambda s: s.offsets),
    Case("sequence_expand of integers",
         lambda s: po.sequence_expand(s.lengths, s.offsets),
         lambda s: s.lengths[s.rows]),
    Case("offsets_to_ids", lambda s: po.offsets_to_ids(s.offsets), lambda s: s.rows),
    Case("offsets_to_positions",
         lambda s: po.offsets_to_positions(s.offsets),
         lambda s: s.positions),
    Case("ids_to_offsets", lambda s: po.ids_to_offsets(s.rows, count=s.count), lambda s: s.offsets),
    Case("positions_to_offsets",
         lambda s: po.positions_to_offsets(s.positions),
         lambda s: s.offsets.unique()),
    Case("sequence_mask",
         lambda s: po.sequence_mask(s.lengths),
         lambda s: torch.arange(s.longest) < s.lengths[:, None]),
    Case("sequence_select",
         lambda s: po.sequence_select(s.x, s.offsets, s.ids > 0)[0],
         lambda s: s.x[s.ids > 0]),
    Case("sequence_slice",
         lambda s: po.sequence_slice(s.x, s.offsets, s.lengths // 2, s.lengths // 3)[0],
         lambda s: plain.each(s, s.x, lambda rows: rows[len(rows) // 2 :][: len(rows) // 3])),
    Case("sequence_concat",
         lambda s: po.sequence_concat([(s.x, s.offsets), (-s.x, s.offsets)]),
         lambda s: (plain.each(s, s.x, lambda rows: torch.cat([rows, -rows])), 2 * s.offsets)),
]
# fmt: on

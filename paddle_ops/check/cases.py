"""The table of checks. Each has a public name, our call, and the same in plain PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import paddle_ops as po
from paddle_ops.check import plain
from paddle_ops.check.sample import HEIGHT, TAPS, Sample

Route = Callable[[Sample], Any]  # Returns a tensor, or a tuple of them.


class Case(NamedTuple):
    name: str  # The public name, then what sets this case apart.
    ours: Route
    plain: Route


def _pooling(reduce: str) -> Case:
    return Case(
        f"sequence_pool {reduce}",
        lambda s: po.sequence_pool(s.x, s.offsets, reduce=reduce),
        lambda s: plain.pool(s, s.x, reduce),
    )


def _product(reduce: str) -> Case:
    return Case(
        f"matmul {reduce}",
        lambda s: po.matmul(s.matrix, s.table, reduce=reduce),
        lambda s: plain.pool(s, s.values[:, None] * s.table[s.ids], reduce),
    )


def _bag(mode: str, sparse: bool) -> Case:
    return Case(
        f"embedding_bag {mode}" + ", sparse gradient" * sparse,
        lambda s: po.embedding_bag(s.ids, s.table, s.offsets[:-1], mode=mode, sparse=sparse),
        lambda s: plain.pool(s, s.table[s.ids], mode),
    )


def _row_sparse(s: Sample, values: Tensor) -> Tensor:
    return po.SelectedRows(s.ids, values, HEIGHT).to_torch()


def _optimizer(name: str, **options: Any) -> Case:
    """Two steps on the same rows, on which a lazy update equals torch's dense one."""

    def stepped(
        optimizers: Any, start: Tensor, gradient: Callable[[Tensor], Tensor], s: Sample
    ) -> Tensor:
        table = torch.nn.Parameter(start)
        optimizer = getattr(optimizers, name)([table], lr=0.5, **options)
        for step in ("first", "second"):
            table.grad = gradient(s.numbers(step, s.total, s.width))
            optimizer.step()
        return table.detach()

    def ours(s: Sample) -> Tensor:
        table = s.numbers("table", HEIGHT, s.width)
        return stepped(po.optim, table, lambda g: _row_sparse(s, g), s)

    def stock(s: Sample) -> Tensor:
        table, rows = s.numbers("table", HEIGHT, s.width), s.ids.unique()
        updated = stepped(torch.optim, table[rows], lambda g: plain.by_id(s, g)[rows], s)
        return table.index_copy(0, rows, updated)

    return Case(f"optim.{name}", ours, stock)


def _clipped(clip: Callable[..., Any], gradient: Tensor) -> Tensor:
    table = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    table.grad = gradient.detach().clone()
    clip([table], 0.5)
    return table.grad


def _pruned(s: Sample) -> Tensor:
    return s.numbers("weight", HEIGHT, s.width).relu()


WINDOW: dict[str, Any] = {"context_length": TAPS}

# fmt: off
SEQUENCES = [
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
    Case("sequence_conv",
         lambda s: po.sequence_conv(s.x, s.offsets, s.filters, s.per_id),
         lambda s: plain.windows(s, s.x).flatten(1) @ s.filters + s.per_id),
    Case("row_conv",
         lambda s: po.row_conv(s.x, s.offsets, s.taps, s.per_column),
         lambda s: (plain.windows(s, s.x, 0) * s.taps).sum(1) + s.per_column),
    Case("add_position_encoding",
         lambda s: po.add_position_encoding(s.even, s.offsets, interleaved=True),
         lambda s: s.even + plain.sinusoids(s)),
    *map(_pooling, plain.REDUCTIONS),
    Case("sequence_softmax",
         lambda s: po.sequence_softmax(s.x, s.offsets),
         lambda s: plain.softmax(s, s.x)),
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
]

MATRICES = [
    *map(_product, ["sum", "mean", "max", "min"]),
    Case("matmul without values",
         lambda s: s.pattern @ s.table,
         lambda s: plain.pool(s, s.table[s.ids])),
    Case("matmul transposed",
         lambda s: s.matrix.T @ s.pooled,
         lambda s: plain.by_id(s, s.values[:, None] * s.pooled[s.rows])),
    Case("matmul with heads",
         lambda s: s.pattern.with_values(s.head_values) @ s.head_table,
         lambda s: plain.pool(s, s.head_values[..., None] * s.head_table[s.ids])),
    Case("SparseMatrix.coo",
         lambda s: po.SparseMatrix.coo(s.ids, s.rows, None, (HEIGHT, s.count)) @ s.pooled,
         lambda s: plain.by_id(s, s.pooled[s.rows])),
    Case("sampled_matmul",
         lambda s: po.sampled_matmul(s.pooled, s.table, s.pattern, trans_b=True).values,
         lambda s: (s.pooled[s.rows] * s.table[s.ids]).sum(1)),
    Case("sampled_add",
         lambda s: po.sampled_add(s.pooled, s.table, s.pattern).values,
         lambda s: s.pooled[s.rows] + s.table[s.ids]),
    Case("sparse_softmax",
         lambda s: po.sparse_softmax(s.pattern.with_values(s.head_values)).values,
         lambda s: plain.softmax(s, s.head_values)),
    Case("nn.SparseLinear",
         lambda s: po.nn.SparseLinear(po.SparseMatrix.from_dense(_pruned(s)), bias=False)(s.x),
         lambda s: s.x @ _pruned(s).T),
]

TABLES = [
    *(_bag(mode, sparse) for mode in ("sum", "mean", "max") for sparse in (False, True)),
    Case("SelectedRows.merge",
         lambda s: po.SelectedRows(s.ids, s.x, HEIGHT).merge().values,
         lambda s: plain.by_id(s, s.x)[s.ids.unique()]),
    _optimizer("SGD", momentum=0.5),
    _optimizer("Adagrad"),
    _optimizer("Adam"),
    _optimizer("AdamW", weight_decay=0.25),
    Case("optim.clip_grad_norm_",
         lambda s: _clipped(po.optim.clip_grad_norm_, _row_sparse(s, s.x)),
         lambda s: _clipped(torch.nn.utils.clip_grad_norm_, plain.by_id(s, s.x))),
    Case("optim.clip_grad_value_",
         lambda s: _clipped(po.optim.clip_grad_value_, _row_sparse(s, s.x)),
         lambda s: _clipped(torch.nn.utils.clip_grad_value_, plain.by_id(s, s.x))),
]
# fmt: on

CASES = SEQUENCES + MATRICES + TABLES

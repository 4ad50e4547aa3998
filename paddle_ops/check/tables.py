"""The checks of embedding tables and their optimizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import paddle_ops as po
from paddle_ops.check import plain
from paddle_ops.check.case import Case
from paddle_ops.check.sample import HEIGHT, Sample

RATE = 0.5


def _bag(mode: str, sparse: bool) -> Case:
    return Case(
        f"embedding_bag {mode}" + ", sparse gradient" * sparse,
        lambda s: po.embedding_bag(s.ids, s.table, s.offsets[:-1], mode=mode, sparse=sparse),
        lambda s: plain.pool(s, s.table[s.ids], mode),
    )


def _row_sparse(s: Sample, values: Tensor) -> Tensor:
    return po.SelectedRows(s.ids, values, HEIGHT).to_torch()


def _steps(s: Sample, in_backward: bool) -> list[Tensor]:
    """Two gradients: of the bags' maxima and then of their weighted sums, or of each id's row."""
    rows = s.count if in_backward else s.total
    return [s.numbers(step, rows, s.width) for step in ("first", "second")]


def _our_steps(s: Sample, name: str, in_backward: bool, **options: Any) -> Tensor:
    layer = po.nn.EmbeddingBagCollection([HEIGHT], s.width, device=s.device, dtype=s.dtype)
    layer.table(0).copy_(s.numbers("table", HEIGHT, s.width))
    (table,) = layer.parameters()
    optimizer = getattr(po.optim, name)([table], lr=RATE, **options)
    if in_backward:
        po.optim.update_in_backward(layer, optimizer)
    lookups = ("max", None), ("sum", s.numbers("weights", s.total))
    for gradient, (mode, weights) in zip(_steps(s, in_backward), lookups):
        if in_backward:
            layer.mode = mode
            layer(s.ids, s.offsets, weights).backward(gradient)
        else:
            table.grad = _row_sparse(s, gradient)
        optimizer.step()
    return table.detach()


def _dense_steps(s: Sample, in_backward: bool) -> list[Tensor]:
    first, second = _steps(s, in_backward)
    if not in_backward:
        return [plain.by_id(s, first), plain.by_id(s, second)]
    table = s.numbers("table", HEIGHT, s.width).requires_grad_()
    (of_maxima,) = torch.autograd.grad(plain.pool(s, table[s.ids], "max"), table, first)
    return [of_maxima, plain.by_id(s, second[s.rows] * s.numbers("weights", s.total, 1))]


def _stock_steps(
    name: str, start: Tensor, gradients: list[Tensor], rowwise: bool = False, **options: Any
) -> Tensor:
    if rowwise:
        sums = start.new_zeros(len(start), 1)
        for gradient in gradients:
            gradient = gradient + options.get("weight_decay", 0) * start
            sums += gradient.square().mean(1, keepdim=True)
            start = start - RATE * gradient / (sums.sqrt() + 1e-10)
        return start
    optimizer = getattr(torch.optim, name)([start], lr=RATE, **options)
    for gradient in gradients:
        start.grad = gradient
        optimizer.step()
    return start


def _optimizer(
    label: str, in_backward: bool = False, lazy: bool = True, rounds: bool = False, **options: Any
) -> Case:
    """Two steps on the same rows, on which a lazy update equals torch's dense one."""
    name = label.split()[0]

    def ours(s: Sample) -> Tensor:
        return _our_steps(s, name, in_backward, lazy=lazy, stochastic_rounding=rounds, **options)

    def stock(s: Sample) -> Tensor:
        table = s.numbers("table", HEIGHT, s.width)
        rows = s.ids.unique() if lazy else torch.arange(HEIGHT)
        gradients = [gradient[rows] for gradient in _dense_steps(s, in_backward)]
        return table.index_copy(0, rows, _stock_steps(name, table[rows], gradients, **options))

    return Case(f"optim.{label}", ours, stock)


def _every_form(label: str, **options: Any) -> list[Case]:
    return [
        _optimizer(label, **options),
        _optimizer(f"{label} on all rows", lazy=False, weight_decay=0.25, **options),
        _optimizer(f"{label} in backward", in_backward=True, **options),
    ]


def _clipped(clip: Callable[..., Any], gradient: Tensor) -> Tensor:
    table = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    table.grad = gradient.detach().clone()
    clip([table], 0.5)
    return table.grad


def _collection(s: Sample, updates: bool) -> tuple[Tensor, ...]:
    """Two tables, which get the same bags. Also returns their gradient, or them after a step."""
    layer = po.nn.EmbeddingBagCollection([HEIGHT] * 2, s.width, device=s.device, dtype=s.dtype)
    for index, table in enumerate(s.numbers("tables", 2, HEIGHT, s.width)):
        layer.table(index).copy_(table)
    (weight,) = layer.parameters()
    optimizer = po.optim.SGD([weight], lr=RATE)
    if updates:
        po.optim.update_in_backward(layer, optimizer)
    out = layer(s.ids.repeat(2), torch.cat([s.offsets[:-1], s.offsets + s.total]))
    out.backward(s.numbers("upstream", *out.shape))
    return out.detach(), weight.detach() if weight.grad is None else weight.grad


def _plain_collection(s: Sample, updates: bool) -> tuple[Tensor, ...]:
    tables = s.numbers("tables", 2, HEIGHT, s.width).requires_grad_()
    out = torch.cat([plain.pool(s, table[s.ids]) for table in tables], 1)
    (grad,) = torch.autograd.grad(out, tables, s.numbers("upstream", *out.shape))
    return out.detach(), (tables.detach() - RATE * grad if updates else grad).flatten(0, 1)


# fmt: off
CASES = [
    *(_bag(mode, sparse) for mode in ("sum", "mean", "max") for sparse in (False, True)),
    Case("embedding_bag with weights and padding",
         lambda s: po.embedding_bag(s.ids, s.table, s.offsets[:-1], mode="sum",
                                    per_sample_weights=s.values, padding_idx=1),
         lambda s: plain.pool(s, (s.values * (s.ids != 1))[:, None] * s.table[s.ids])),
    Case("embedding_bag with int32 ids",
         lambda s: po.embedding_bag(s.ids.int(), s.table, s.offsets[:-1].int(), mode="sum"),
         lambda s: plain.pool(s, s.table[s.ids])),
    Case("nn.EmbeddingBagCollection",
         lambda s: _collection(s, False),
         lambda s: _plain_collection(s, False)),
    Case("optim.update_in_backward",
         lambda s: _collection(s, True),
         lambda s: _plain_collection(s, True)),
    Case("SelectedRows.merge",
         lambda s: po.SelectedRows(s.ids, s.x, HEIGHT).merge().values,
         lambda s: plain.by_id(s, s.x)[s.ids.unique()]),
    Case("SelectedRows.merge with 64-bit rows",
         lambda s: po.SelectedRows(s.ids << 32, s.x, HEIGHT << 32).merge().values,
         lambda s: plain.by_id(s, s.x)[s.ids.unique()]),
    *_every_form("SGD", momentum=0.5),
    *_every_form("Adagrad row-wise", rowwise=True),
    *_every_form("RMSprop", alpha=0.5),
    *_every_form("Adam"),
    _optimizer("Adagrad"),
    _optimizer("RMSprop centered, with momentum", alpha=0.5, centered=True, momentum=0.5),
    _optimizer("Adam with stochastic rounding", rounds=True),
    _optimizer("AdamW", weight_decay=0.25),
    Case("optim.clip_grad_norm_",
         lambda s: _clipped(po.optim.clip_grad_norm_, _row_sparse(s, s.x)),
         lambda s: _clipped(torch.nn.utils.clip_grad_norm_, plain.by_id(s, s.x))),
    Case("optim.clip_grad_value_",
         lambda s: _clipped(po.optim.clip_grad_value_, _row_sparse(s, s.x)),
         lambda s: _clipped(torch.nn.utils.clip_grad_value_, plain.by_id(s, s.x))),
]
# fmt: on

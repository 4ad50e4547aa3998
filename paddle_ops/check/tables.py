"""The checks of embedding tables and their optimizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import paddle_ops as po
from paddle_ops.check import plain
from paddle_ops.check.case import Case, Route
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


def _steps(s: Sample) -> list[Tensor]:
    return [s.numbers(step, s.total, s.width) for step in ("first", "second")]


def _stepped(make: Callable[..., Any], start: Tensor, gradients: list[Tensor]) -> Tensor:
    table = torch.nn.Parameter(start)
    optimizer = make([table], lr=RATE)
    for table.grad in gradients:
        optimizer.step()
    return table.detach()


def _our_steps(name: str, **options: Any) -> Route:
    def route(s: Sample) -> Tensor:
        make = partial(getattr(po.optim, name), **options)
        table = s.numbers("table", HEIGHT, s.width)
        return _stepped(make, table, [_row_sparse(s, step) for step in _steps(s)])

    return route


def _optimizer(label: str, lazy: bool = True, rounds: bool = False, **options: Any) -> Case:
    """Two steps on the same rows, on which a lazy update equals torch's dense one."""
    name = label.split()[0]

    def stock(s: Sample) -> Tensor:
        table = s.numbers("table", HEIGHT, s.width)
        rows = s.ids.unique() if lazy else torch.arange(HEIGHT)
        make = partial(getattr(torch.optim, name), **options)
        gradients = [plain.by_id(s, step)[rows] for step in _steps(s)]
        return table.index_copy(0, rows, _stepped(make, table[rows], gradients))

    ours = _our_steps(name, lazy=lazy, stochastic_rounding=rounds, **options)
    return Case(f"optim.{label}", ours, stock)


def _plain_rowwise(s: Sample) -> Tensor:
    table, sums = s.numbers("table", HEIGHT, s.width), torch.zeros(HEIGHT, 1, dtype=s.dtype)
    for step in _steps(s):
        gradient = plain.by_id(s, step)
        sums += gradient.square().mean(1, keepdim=True)
        table -= RATE * gradient / (sums.sqrt() + 1e-10)
    return table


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
    Case("nn.EmbeddingBagCollection",
         lambda s: _collection(s, False),
         lambda s: _plain_collection(s, False)),
    Case("optim.update_in_backward",
         lambda s: _collection(s, True),
         lambda s: _plain_collection(s, True)),
    Case("SelectedRows.merge",
         lambda s: po.SelectedRows(s.ids, s.x, HEIGHT).merge().values,
         lambda s: plain.by_id(s, s.x)[s.ids.unique()]),
    _optimizer("SGD", momentum=0.5),
    _optimizer("Adagrad"),
    Case("optim.Adagrad row-wise", _our_steps("Adagrad", rowwise=True), _plain_rowwise),
    _optimizer("RMSprop", alpha=0.5),
    _optimizer("RMSprop centered, with momentum", alpha=0.5, centered=True, momentum=0.5),
    _optimizer("Adam"),
    _optimizer("Adam on all rows", lazy=False, weight_decay=0.25),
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

"""The checks of embedding tables and their optimizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import paddle_ops as po
from paddle_ops.check import plain
from paddle_ops.check.case import Case
from paddle_ops.check.sample import HEIGHT, Sample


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


def _collection(s: Sample, updates: bool) -> tuple[Tensor, ...]:
    """Two tables, which get the same bags. Also returns their gradient, or them after a step."""
    layer = po.nn.EmbeddingBagCollection([HEIGHT] * 2, s.width, device=s.device, dtype=s.dtype)
    for index, table in enumerate(s.numbers("tables", 2, HEIGHT, s.width)):
        layer.table(index).copy_(table)
    (weight,) = layer.parameters()
    if updates:
        po.optim.update_in_backward(layer, po.optim.SGD([weight], lr=0.5))
    out = layer(s.ids.repeat(2), torch.cat([s.offsets[:-1], s.offsets + s.total]))
    out.backward(s.numbers("upstream", *out.shape))
    return out.detach(), weight.detach() if weight.grad is None else weight.grad


def _plain_collection(s: Sample, updates: bool) -> tuple[Tensor, ...]:
    tables = s.numbers("tables", 2, HEIGHT, s.width).requires_grad_()
    out = torch.cat([plain.pool(s, table[s.ids]) for table in tables], 1)
    (grad,) = torch.autograd.grad(out, tables, s.numbers("upstream", *out.shape))
    return out.detach(), (tables.detach() - 0.5 * grad if updates else grad).flatten(0, 1)


# fmt: off
CASES = [
    *(_bag(mode, sparse) for mode in ("sum", "mean", "max") for sparse in (False, True)),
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
    _optimizer("RMSprop", alpha=0.5),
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

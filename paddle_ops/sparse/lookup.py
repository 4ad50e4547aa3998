"""Pools listed rows of a table whose gradient is row-sparse, or goes straight into its update."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.modes import is_plain
from paddle_ops._core.torch_private import bare_apply, has_dual_level
from paddle_ops.rows.receivers import RECEIVERS
from paddle_ops.rows.update import Terms
from paddle_ops.segments.layout import Pooling, Segments
from paddle_ops.sparse.products import Spmm, SpmmExtreme


def hands_over_terms(table: Tensor, weights: Tensor | None) -> bool:
    """Whether the lookup's backward can give its terms to `update_in_backward`."""
    if not (is_plain(table, weights) and id(table) in RECEIVERS):
        return False
    return torch.is_grad_enabled() and table.requires_grad and not has_dual_level()


def _product(table: Any, weights: Tensor | None, bags: Segments, pooling: int) -> Any:
    if pooling == Pooling.MAX:
        return SpmmExtreme(weights, table, minimum=False, sparse_grad=True, pattern=bags)
    return Spmm(weights, table, pooling=pooling, sparse_grad=True, pattern=bags)


class _HandingOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, weights: Tensor | None, call: Any) -> Tensor:
        bags, pooling, features = call
        result = _product(table, weights, bags, pooling).run()
        out, winners = result if pooling == Pooling.MAX else (result, None)
        held = table if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(held, weights, winners, bags.offsets, bags.indices)
        ctx.call = table, Pooling.SUM if pooling == Pooling.MAX else pooling, features
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        held, weights, winners, offsets, rows = ctx.saved_tensors
        table, pooling, features = ctx.call
        needs = {name for name, flag in zip(("dense", "values"), ctx.needs_input_grad) if flag}
        receiver = RECEIVERS.get(id(table))
        if receiver and "dense" in needs and is_plain(grad) and not torch.is_grad_enabled():
            averages = pooling == Pooling.MEAN
            receiver.receive(Terms(grad, rows, offsets, weights, winners, averages, features))
            needs.remove("dense")
        found = {}
        if needs:
            product = _product(held, weights, Segments(offsets, rows, None, len(table)), pooling)
            found = product.but(winners=winners).both_gradients(grad, frozenset(needs))
        return tuple(found[name] if name in needs else None for name in ("dense", "values", ""))


_handing_over = bare_apply(_HandingOver)


def pool_rows(
    table: Tensor, weights: Tensor | None, bags: Segments, pooling: int, features: int = 1
) -> Tensor:
    """`[bags, D]`. The pattern has no order, so `weights` follow its indices.

    `features` is the hint that `Terms` describes.
    """
    if hands_over_terms(table, weights):
        RECEIVERS[id(table)].check_lookup()
        return _handing_over(table, weights, (bags, pooling, features))
    result = _product(table, weights, bags, pooling).apply()
    return result[0] if pooling == Pooling.MAX else result

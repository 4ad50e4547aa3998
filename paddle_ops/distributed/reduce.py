"""Sums of row-sparse tensors over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.modes import refuse_derivatives
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.rows.selected_rows import SelectedRows


def sum_over_ranks(
    exchange: Exchange, local: SelectedRows, counts: Sequence[int], divisor: int
) -> SelectedRows:
    """Every rank merges the same list in the same order, so all get the same bits."""
    rows, values = (torch.cat(exchange.gather(x, counts)) for x in (local.rows, local.values))
    total = SelectedRows(rows, values, local.height).merge()
    if divisor != 1:
        total.values.div_(divisor)
    return total


def _averages(op: Any) -> bool:
    total, mean = ("sum", "mean") if isinstance(op, str) else (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
    if op not in (total, mean):
        raise ValueError(f"op is {op!r}, expected 'sum', 'mean', ReduceOp.SUM or ReduceOp.AVG")
    return op == mean


def all_reduce(
    selected_rows: SelectedRows,
    op: str | dist.ReduceOp | dist.ReduceOp.RedOpType = "sum",
    group: dist.ProcessGroup | None = None,
) -> SelectedRows:
    """Sums or averages one SelectedRows from each rank. Bad input on any rank raises on all.

    Args:
        selected_rows: any number of rows. Its shape and dtype must be the same on every rank.
        op: "sum" or `ReduceOp.SUM`; or "mean" or `ReduceOp.AVG`, to divide by the number of ranks.
        group: by default, all processes.

    Returns:
        A new, merged SelectedRows. Ranks with the same device type and CPU instruction set get
        the same bits.

    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> total = all_reduce(SelectedRows(torch.tensor([2, 0, 2]), torch.ones(3), 3))
    >>> total.rows, total.values
    (tensor([0, 2]), tensor([1., 2.]))
    >>> dist.destroy_process_group()
    """
    given = [selected_rows.values] if isinstance(selected_rows, SelectedRows) else []
    exchange = Exchange(group, given, slots=1)
    with exchange.sharing_errors():
        if not given:
            got = type(selected_rows).__name__
            raise TypeError(f"selected_rows must be a SelectedRows, got {got}")
        refuse_derivatives("all_reduce", *given)
        backend = exchange.backend_for(selected_rows.values)
        averages, dtype = _averages(op), selected_rows.values.dtype
        # Halves travel as float32, so that the whole sum rounds once.
        local = selected_rows.to(accumulator_dtype(dtype)).merge()
    name = "mean" if averages else "sum"
    description = f"height {local.height}, row shape {list(local.shape[1:])}, {dtype}, op {name}"
    (counts,) = exchange.agree(f"{description}, over {backend}", [len(local.rows)])
    return sum_over_ranks(exchange, local, counts, exchange.size if averages else 1).to(dtype)

"""Tables of which every rank holds a copy, and the collectives that keep the copies equal."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Container, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.torch_private import version_of
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.distributed.reduce import sum_over_ranks
from paddle_ops.rows.gradients import as_selected_rows
from paddle_ops.rows.receivers import updated_in_backward
from paddle_ops.rows.selected_rows import SelectedRows

# What a rank reports in place of a row count or a fingerprint.
_NO_GRADIENT, _DENSE_GRADIENT, _NOT_AVERAGED = -1, -2, -3

# Replicas live as long as their model or one of its tables' layers. The modules themselves are left
# untouched, so that a copy or a pickle of a model is an ordinary model.
_by_module: weakref.WeakKeyDictionary[Module, list[Replicas]] = weakref.WeakKeyDictionary()
_serial_numbers = itertools.count()


class Replicas:
    """The tables of one TableSync, by name. Every rank must make the same calls."""

    def __init__(
        self, model: Module, tables: dict[str, Tensor], group: dist.ProcessGroup | None
    ) -> None:
        for older, names in replicas_among(set(tables.values())):
            older.release(names)
        self.tables, self.group = tables, group
        self.serial_number = next(_serial_numbers)
        self._model = weakref.ref(model)
        # Under `join` some ranks may have left the loop, and meet the others in backward only.
        self.is_joining = False
        self.has_local_gradients = False
        for module in (model, *(model.get_submodule(name.rpartition(".")[0]) for name in tables)):
            _by_module.setdefault(module, []).append(self)

    def release(self, names: Container[str]) -> None:
        self.tables = {name: table for name, table in self.tables.items() if name not in names}

    def names_among(self, params: Container[Tensor | None]) -> list[str]:
        """The tables that are among `params`, or whose replacements are."""
        pairs = self.tables.items()
        return [name for name, table in pairs if table in params or self._current(name) in params]

    def _current(self, name: str) -> Tensor | None:
        table, module = self.tables[name], self._model()
        if module is None:
            return table
        *path, attribute = name.split(".")
        for step in path:
            module = getattr(module, step, None)
        # Pruning and parametrizations keep the table in its layer, under another name.
        if isinstance(module, Module) and any(p is table for p in module.parameters()):
            return table
        return getattr(module, attribute, None)

    def _check(self, names: Iterable[str]) -> None:
        for name in names:
            if self._current(name) is not self.tables[name]:
                raise ValueError(f"the model's {name} was replaced; create a new TableSync")
            if updated_in_backward(self.tables[name]):
                raise RuntimeError(
                    f"{name} is updated in the backward pass, so TableSync has no gradient to "
                    "average and the ranks drift apart; remove the handle, or use shard_tables"
                )

    def _exchange(self, slots: int) -> Exchange:
        return Exchange(self.group, list(self.tables.values()), slots)

    @property
    def ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.group or dist.group.WORLD)

    def is_true_anywhere(self, what: str, flag: bool) -> bool:
        return any(self._exchange(1).agree(what, [flag])[0])

    def broadcast(self, source: int, names: Iterable[str]) -> None:
        """Copies the tables of the process whose global rank is `source` to all others."""
        for table in (self.tables[name] for name in names):
            values = table.detach().contiguous()
            dist.broadcast(values, source, self.group)
            table.detach().copy_(values)

    @torch.no_grad()
    def average_if_needed(self, names: Sequence[str], settings: str = "") -> None:
        """Averages the gradients that some rank has changed since. `settings` must be the same."""
        if self.is_joining:
            if self.has_local_gradients:
                raise RuntimeError(
                    "a table got a gradient after DistributedDataParallel's last synchronised "
                    "backward pass, and under join() the ranks cannot meet to average it"
                )
            return
        exchange = self._exchange(len(self.tables))
        with exchange.sharing_errors():
            self._check(names)
            marks = [_fingerprint(t.grad) if n in names else 0 for n, t in self.tables.items()]
        by_table = zip(self.tables, exchange.agree(", ".join(names) + settings, marks))
        if stale := [n for n, seen in by_table if _NOT_AVERAGED in seen or len(set(seen)) > 1]:
            self.average(stale)

    @torch.no_grad()
    def average(self, names: Sequence[str], *, has_joined: bool = False, share: int = 1) -> None:
        """A rank that has joined adds nothing and keeps nothing, and `share` to the divisor."""
        exchange, tables = self._exchange(1 + len(names)), [self.tables[name] for name in names]
        with exchange.sharing_errors():
            self._check(names)
            parts, counts = zip(*(_contribution(t, None if has_joined else t.grad) for t in tables))
        shares, *counts_by_table = exchange.agree("tables", [share, *counts])
        for table, part, by_rank in zip(tables, parts, counts_by_table):
            if max(by_rank) == min(by_rank) == _NO_GRADIENT:
                continue
            dtype = table.grad_dtype or table.dtype
            if _DENSE_GRADIENT in by_rank:  # As when the table is also an output layer's weight.
                total = part.to_dense()
                dist.all_reduce(total, group=self.group)
                # torch's fused optimizers assume that a gradient has its parameter's strides.
                grad = torch.empty_like(table, dtype=dtype).copy_(total.div_(sum(shares)))
            else:
                mean = sum_over_ranks(exchange, part, [max(n, 0) for n in by_rank], sum(shares))
                grad = mean.to(dtype).to_torch()._coalesced_(True)
            if not has_joined:
                table.grad = grad
                mark_averaged(grad)
        self.has_local_gradients = False


def replicas_among(params: Container[Tensor | None]) -> list[tuple[Replicas, list[str]]]:
    """Who keeps which of `params` in step, in an order that is the same on every rank."""
    everyone = {replicas for listed in _by_module.values() for replicas in listed}
    in_order = sorted(everyone, key=lambda replicas: replicas.serial_number)
    return [(replicas, names) for replicas in in_order if (names := replicas.names_among(params))]


def mark_averaged(grad: Tensor | None) -> None:
    if grad is not None:
        vars(grad)["_averaged_at_version"] = version_of(grad)


def _fingerprint(grad: Tensor | None) -> int:
    """Equal on all ranks for an averaged gradient. The sum shows writes that count no version."""
    if grad is None:
        return _NO_GRADIENT
    if vars(grad).get("_averaged_at_version") != version_of(grad):
        return _NOT_AVERAGED
    values = grad._values() if grad.is_sparse else grad
    return int(values.sum(dtype=accumulator_dtype(grad.dtype)).double().view(torch.int64))


def _contribution(table: Tensor, grad: Tensor | None) -> tuple[SelectedRows | Tensor, int]:
    """What this rank adds to the table's gradient, and the count that it reports."""
    dtype = accumulator_dtype(table.dtype)
    if grad is None:
        values = table.new_empty((0, *table.shape[1:]), dtype=dtype)
        return SelectedRows(table.new_empty(0, dtype=torch.int64), values, len(table)), _NO_GRADIENT
    if not grad.is_sparse:
        return grad.to(dtype).contiguous(), _DENSE_GRADIENT
    merged = as_selected_rows(grad.to(dtype)).merge()
    return merged, len(merged.rows)

"""Row-sparse gradients across processes, on torch.distributed."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops._core.operator import refuse_derivatives
from paddle_ops.rows.gradients import as_selected_rows
from paddle_ops.rows.selected_rows import SelectedRows

__all__ = ["TableSync", "all_reduce"]

# What a rank reports in place of a row count.
_NO_GRADIENT, _DENSE_GRADIENT = -1, -2


@dataclass
class _Exchange:
    """The collectives of one call. Ranks first compare notes, so all go on or all raise."""

    group: dist.ProcessGroup | None
    tensors: Sequence[Tensor]  # What this rank brings, if anything.
    slots: int  # How many counts each rank reports.

    def __post_init__(self) -> None:
        self.size = dist.get_world_size(self.group)
        if self.size < 1:
            raise ValueError("this process is not a member of group")
        pairs = dist.get_backend_config(self.group).split(",")
        self.backends = dict(pair.split(":") for pair in pairs)
        # Notes must take the same backend on every rank, wherever a rank's own tensors are.
        kind = "cpu" if "cpu" in self.backends else next(iter(self.backends))
        self.device = next((x.device for x in self.tensors if x.device.type == kind), kind)

    def backend_for(self, x: Tensor) -> str:
        if x.device.type not in self.backends:
            raise ValueError(f"got a tensor on {x.device}, but group serves {list(self.backends)}")
        return self.backends[x.device.type]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in this block reaches the other ranks in their call of `agree`."""
        try:
            yield
        except Exception as error:
            self._compare(f"{type(error).__name__}: {error}", [0] * self.slots, failed=True)
            raise

    def agree(self, description: str, counts: Sequence[int] = ()) -> list[tuple[int, ...]]:
        """Returns each slot's counts by rank, once all ranks have given the same description."""
        counts_by_slot, error = self._compare(description, counts, failed=False)
        if error is not None:
            raise error
        return counts_by_slot

    def _compare(
        self, text: str, counts: Sequence[int], failed: bool
    ) -> tuple[list[tuple[int, ...]], Exception | None]:
        data = text.encode()
        note = torch.tensor([[failed, len(data), zlib.crc32(data), *counts]], device=self.device)
        notes = torch.cat(self._gather(note, [1] * self.size)).tolist()
        failures, lengths, checksums, *counts_by_slot = zip(*notes)
        if not any(failures) and len(set(checksums)) == 1:
            return counts_by_slot, None
        parts = self._gather(torch.tensor([*data], dtype=torch.uint8, device=self.device), lengths)
        texts = [f"rank {i} has {bytes(part.tolist()).decode()}" for i, part in enumerate(parts)]
        if any(failures):
            return [], RuntimeError(f"another process failed: {texts[failures.index(1)]}")
        other = next(i for i, checksum in enumerate(checksums) if checksum != checksums[0])
        return [], ValueError(f"the ranks differ: {texts[0]}, but {texts[other]}")

    def _gather(self, local: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's tensor. They travel padded, since gloo gathers equal sizes only."""
        padded = local.new_zeros((max(counts), *local.shape[1:]))
        padded[: len(local)] = local
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel() > 0:
            dist.all_gather(parts, padded, self.group)
        return [part[:count] for part, count in zip(parts, counts)]

    def reduce(self, local: SelectedRows, counts: Sequence[int], averages: bool) -> SelectedRows:
        """Every rank merges the same list in the same order, so all get the same bits."""
        rows, values = (torch.cat(self._gather(x, counts)) for x in (local.rows, local.values))
        total = SelectedRows(rows, values, local.height).merge()
        if averages:
            total.values.div_(self.size)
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
    exchange = _Exchange(group, given, slots=1)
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
    return exchange.reduce(local, counts, averages).to(dtype)


class TableSync:
    """Keeps a model's sparse tables in step while DistributedDataParallel handles the rest.

    Create it on every rank before wrapping the model: it copies the first rank's tables to all, and
    tells DistributedDataParallel to ignore them. Then call `average_gradients` before each step.

    Args:
        model: not yet wrapped, and on its device.
        tables: parameters of `model`. By default, the weights of its `Embedding` and `EmbeddingBag`
            layers that have `sparse=True`.
        group: by default, all processes.

    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1))
    >>> sync = TableSync(model)
    >>> parallel = DistributedDataParallel(model)
    >>> parallel(torch.tensor([7, 2, 7])).sum().backward()
    >>> sync.average_gradients()
    >>> model[0].weight.grad.indices()
    tensor([[2, 7]])
    >>> del parallel  # torch can deadlock if this outlives its process group.
    >>> dist.destroy_process_group()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tables: Iterable[Tensor] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if tables is None:
            layers = torch.nn.Embedding, torch.nn.EmbeddingBag
            tables = [m.weight for m in model.modules() if isinstance(m, layers) and m.sparse]
        self.tables, self.group = list(dict.fromkeys(tables)), group
        exchange = _Exchange(group, self.tables, slots=0)
        with exchange.sharing_errors():
            self._model, self._named_tables = model, self._find_in(model)
            descriptions = [
                f"a table {list(t.shape)} of {t.dtype} over {exchange.backend_for(t)}"
                for t in self.tables
            ]
        exchange.agree(" and ".join(descriptions))
        for table in self.tables:
            values = table.detach().contiguous()
            dist.broadcast(values, group=group, group_src=0)
            table.detach().copy_(values)
        ignored = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
        # The reducer spells a root parameter with a leading dot, and torch.compile adds a level.
        for prefix in ("", ".", "_orig_mod."):
            ignored += [prefix + name for name in self._named_tables]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)

    def _find_in(self, model: torch.nn.Module) -> dict[str, Tensor]:
        if isinstance(model, DistributedDataParallel):
            raise ValueError("create TableSync before wrapping the model, not after")
        if not self.tables:
            raise ValueError("there are no tables: use layers with sparse=True, or pass `tables`")
        tables = set(self.tables)
        if not tables <= set(model.parameters()):
            raise ValueError("tables holds a tensor that is not a parameter of model")
        parameters = model.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in parameters if parameter in tables}

    def _check_tables_are_in_use(self) -> None:
        """DistributedDataParallel ignores tables by name, so nothing would sync a new one."""
        for name, table in self._named_tables.items():
            layer = self._model.get_submodule(name.rpartition(".")[0])
            if not any(parameter is table for parameter in layer.parameters()):
                raise ValueError(f"the model's {name} was replaced; create a new TableSync")

    @torch.no_grad()
    def average_gradients(self) -> None:
        """Replaces each table's gradient by its mean over the ranks. Every rank must call this.

        A rank without a gradient counts as zeros. If no rank has one, it stays None.
        """
        exchange = _Exchange(self.group, self.tables, len(self.tables))
        with exchange.sharing_errors():
            self._check_tables_are_in_use()
            merged, counts = zip(*map(_local_gradient, self.tables))
        for table, local, by_rank in zip(self.tables, merged, exchange.agree("tables", counts)):
            dtype = table.grad_dtype or table.dtype
            if _DENSE_GRADIENT in by_rank:  # As when the table is also an output layer's weight.
                total = local.to_dense()
                dist.all_reduce(total, group=self.group)
                # torch's fused optimizers assume that a gradient has its parameter's strides.
                table.grad = torch.empty_like(table, dtype=dtype).copy_(total.div_(exchange.size))
            elif max(by_rank) != _NO_GRADIENT:
                mean = exchange.reduce(local, [max(n, 0) for n in by_rank], averages=True)
                table.grad = mean.to(dtype).to_torch()._coalesced_(True)


def _local_gradient(table: Tensor) -> tuple[SelectedRows | Tensor, int]:
    """What this rank adds to the table's gradient, and the count that it reports."""
    grad, dtype = table.grad, accumulator_dtype(table.dtype)
    if grad is None:
        values = table.new_empty((0, *table.shape[1:]), dtype=dtype)
        return SelectedRows(table.new_empty(0, dtype=torch.int64), values, len(table)), _NO_GRADIENT
    if not grad.is_sparse:
        return grad.to(dtype).contiguous(), _DENSE_GRADIENT
    merged = as_selected_rows(grad.to(dtype)).merge()
    return merged, len(merged.rows)

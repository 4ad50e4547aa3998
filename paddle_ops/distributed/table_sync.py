"""TableSync: data-parallel training of tables that every rank holds whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from paddle_ops._core.torch_private import without_dynamo, wrap_unscaling
from paddle_ops.distributed.ddp import watch_wrappers
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.distributed.replicas import Replicas, mark_averaged, replicas_among
from paddle_ops.nn.collection import EmbeddingBagCollection
from paddle_ops.rows.shards import around_clipping, shard_of


class TableSync:
    """Keeps a model's sparse tables in step while DistributedDataParallel handles the rest.

    Create it on every rank before wrapping the model. It copies the first rank's tables to all.
    From then on their gradients are averaged in the wrapper's synchronised backward pass, and
    otherwise before unscaling, clipping or the optimizer's step. You need not keep a reference.

    Args:
        model: not yet wrapped, and on its device.
        tables: parameters of `model` with sparse gradients, besides those of its unsharded
            collections and of its `Embedding` and `EmbeddingBag` layers that have `sparse=True`.
        group: by default, all processes.

    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1))
    >>> sync = TableSync(model)
    >>> parallel = DistributedDataParallel(model)
    >>> parallel(torch.tensor([7, 2, 7])).sum().backward()
    >>> model[0].weight.grad.indices()
    tensor([[2, 7]])
    >>> del parallel  # torch can deadlock if this outlives its process group.
    >>> dist.destroy_process_group()
    """

    def __init__(
        self,
        model: Module,
        tables: Iterable[Tensor] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        exchange = Exchange(group, list(model.parameters()), slots=0)
        with exchange.sharing_errors():
            named = _named_tables(model, tables)
            if exchange.size > 1:
                _refuse_max_norm(model, set(named.values()))
            descriptions = [
                f"a table {list(t.shape)} of {t.dtype} named {name} over {exchange.backend_for(t)}"
                for name, t in named.items()
            ]
        exchange.agree(" and ".join(descriptions))
        self._replicas = Replicas(model, named, group)
        self._replicas.broadcast(self._replicas.ranks[0], named)
        watch_wrappers()
        _watch_readers_of_gradients()

    def average_gradients(self) -> None:
        """Replaces each table's gradient by its mean over the ranks, unless that has happened.

        Every rank must make the call. A rank without a gradient counts as zeros. If no rank has
        one, it stays None.
        """
        self._replicas.average_if_needed(list(self._replicas.tables))

    def remove(self) -> None:
        """Stops keeping the tables in step, so that this rank can go on training alone."""
        self._replicas.release(self._replicas.tables)


def _sparse_tables(model: Module) -> Iterator[Tensor]:
    for layer in model.modules():
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.sparse:
            yield layer.weight
        elif isinstance(layer, EmbeddingBagCollection):
            yield from (table for table in layer.parameters() if not shard_of(table))


def _named_tables(model: Module, extra: Iterable[Tensor] | None) -> dict[str, Tensor]:
    """Sorted by name, since the order of a set or of a model's layers can differ by process."""
    if isinstance(model, DistributedDataParallel):
        raise ValueError("create TableSync before wrapping the model, not after")
    params = set(model.parameters())
    tables = set(_sparse_tables(model))
    if extra is not None:
        # A layer that is kept in step already, perhaps in another group, moves only if it is named.
        taken = {owner.tables[name] for owner, names in replicas_among(tables) for name in names}
        tables = (tables & params) - taken | set([extra] if isinstance(extra, Tensor) else extra)
    if not tables:
        raise ValueError("there are no tables: use layers with sparse=True, or pass `tables`")
    if not tables <= params:
        raise ValueError("tables holds a tensor that is not a parameter of model")
    if any(map(shard_of, tables)):
        raise ValueError("tables holds a sharded table, of which the ranks have no copies to sync")
    names: dict[Tensor, str] = {}
    for name, param in sorted(model.named_parameters(remove_duplicate=False)):
        if param in tables:
            names.setdefault(param, name)
    return {name: param for param, name in names.items()}


def _refuse_max_norm(model: Module, tables: set[Tensor]) -> None:
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
            continue
        if layer.max_norm is not None and layer.weight in tables and layer.weight.requires_grad:
            raise ValueError(
                f"{name or 'the layer'} has max_norm, so each rank would rescale the rows of "
                "its own batch and the copies would drift apart; in its place, call "
                "weight.detach().renorm_(norm_type, 0, max_norm) after each step"
            )


@functools.cache
def _watch_readers_of_gradients() -> None:
    register_optimizer_step_pre_hook(_before_step)
    around_clipping.append(_averaged_while_clipping)
    wrap_unscaling(_unscaling_together)


def _owners_among(params: Iterable[Tensor]) -> list[tuple[Replicas, list[str]]]:
    """Once the process group is gone, a rank is on its own."""
    return replicas_among(set(params)) if dist.is_initialized() else []


def _average_among(params: Iterable[Tensor], settings: str = "") -> list[Tensor]:
    """Returns the tables among `params`."""
    owners = _owners_among(params)
    for replicas, names in owners:
        replicas.average_if_needed(names, settings)
    return [replicas.tables[name] for replicas, names in owners for name in names]


@contextmanager
def _averaged_while_clipping(params: list[Tensor]) -> Iterator[None]:
    tables = _average_among(params)
    yield
    for table in tables:
        mark_averaged(table.grad)


def _unscaling_together(unscale: Callable[..., dict[Any, Tensor]]) -> Callable[..., Any]:
    """A rank whose GradScaler skipped a step alone would leave the others waiting in theirs."""

    @functools.wraps(unscale)
    def average_and_unscale(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        tables = _average_among(params, " to unscale")
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        for table in tables:
            mark_averaged(table.grad)
        # The optimizer may also hold parameters that each rank trains for itself.
        for replicas in (owner for owner, _ in _owners_among(params) if not owner.is_joining):
            if replicas.is_true_anywhere("a GradScaler's verdict", any(overflows.values())):
                for flag in overflows.values():
                    flag.fill_(1)
        return overflows

    return average_and_unscale


@without_dynamo
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """`args` starts with the optimizer. With a closure, the gradients are yet to be computed."""
    params = {param for group in optimizer.param_groups for param in group["params"]}
    seeds = [group["seed"] for group in optimizer.param_groups if group.get("stochastic_rounding")]
    settings = f" with the rounding seeds {seeds}" if seeds else ""
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not replicas_among(params):
        _average_among(params, settings)
        return None

    def compute_and_average() -> Any:
        loss = closure()
        _average_among(params, settings)
        return loss

    if len(args) > 1:
        return (optimizer, compute_and_average, *args[2:]), kwargs
    return args, kwargs | {"closure": compute_and_average}

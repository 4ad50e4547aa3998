"""shard_tables: spreads the rows of a collection over the ranks."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from paddle_ops._core.torch_private import without_dynamo
from paddle_ops.distributed.ddp import watch_wrappers
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.distributed.layout import Layout
from paddle_ops.distributed.replicas import replicas_among
from paddle_ops.distributed.shard import Shard
from paddle_ops.distributed.sharded_collection import ShardedCollection, draw_rows_
from paddle_ops.nn.collection import EmbeddingBagCollection
from paddle_ops.optim.optimizer import RowSparseOptimizer
from paddle_ops.rows.pages import prefer_huge_pages
from paddle_ops.rows.receivers import updated_in_backward
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.rows.shards import is_dtensor, shard_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_numbers = itertools.count()


def shard_tables(
    collection: EmbeddingBagCollection, mesh: DeviceMesh | None = None
) -> EmbeddingBagCollection:
    """Leaves each rank with its share of every table's rows. It works in place.

    Call it on every rank, before making the optimizer or wrapping the model. Each rank then looks
    up a batch of its own, and the tables' gradients are means over the ranks.

    Args:
        collection: the values are those of the first rank. On the meta device there are none, and
            each rank draws its own rows on the mesh's device.
        mesh: a one-dimensional `DeviceMesh`. By default all processes take part, with their
            current GPU if they use NCCL and otherwise with the CPU.

    Returns:
        `collection`.

    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> tables = shard_tables(EmbeddingBagCollection([1000, 30], 4, device="meta"))
    >>> tables(torch.tensor([[999, 2], [5, 0]])).shape
    torch.Size([2, 8])
    >>> tables.state_dict()["weight_4"]
    ShardedRows(1030 rows of [1030, 4], torch.float32)
    >>> dist.destroy_process_group()
    """
    if not isinstance(collection, EmbeddingBagCollection):
        got = type(collection).__name__
        raise TypeError(f"collection must be an EmbeddingBagCollection, got {got}")
    group, tables = _group_of(mesh), dict(collection.named_parameters(recurse=False))
    exchange = Exchange(group, list(tables.values()), slots=2)
    with exchange.sharing_errors():
        heights = _heights_by_parameter(collection)
        _check_unclaimed(heights, tables)
        like = tables[next(iter(heights))]
        place = torch.empty(0, device=_device_for(like, mesh, exchange))
        description = f"tables {collection.extra_repr()}, over {exchange.backend_for(place)}"
        description += "".join(f", {tables[name].dtype}" for name in heights)
    are_meta, numbers = exchange.agree(description, [like.is_meta, next(_numbers)])
    if are_meta[0] and not all(are_meta):
        raise ValueError(
            f"the tables' values come from rank 0, but it has none and rank {are_meta.index(0)} has"
        )
    shards, parts = {}, {}
    for name, joined in heights.items():
        table, layout = tables[name], Layout(tuple(joined), exchange.size, exchange.rank)
        shards[name] = Shard(layout, group)
        part = place.new_empty(layout.sizes[layout.rank], table.shape[1], dtype=table.dtype)
        if are_meta[0]:
            draw_rows_(part, shards[name])
        else:
            _scatter(part, table.detach(), layout, exchange)
        parts[table] = Parameter(part, table.requires_grad)
    _swap_all(parts)
    for replicas, names in replicas_among(parts):
        replicas.release(names)
    vars(collection).update(shards=shards, number=numbers[0], lookups=0)
    kind: type = type(collection)
    collection.__class__ = _sharded_class(kind)
    assert isinstance(collection, ShardedCollection)
    collection.mark_parameters()
    watch_wrappers()
    _watch_steps()
    if exchange.size < dist.get_world_size():
        _check_at_first_call(collection)
    return collection


def _group_of(mesh: DeviceMesh | None) -> dist.ProcessGroup | None:
    if mesh is None:
        return None
    if not isinstance(mesh, dist.device_mesh.DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions, expected 1; None stands for all ranks")
    return mesh.get_group()


def _device_for(table: Tensor, mesh: DeviceMesh | None, exchange: Exchange) -> torch.device | str:
    if mesh is not None:
        return table.device if table.device.type == mesh.device_type else mesh.device_type
    if table.device.type in exchange.backends:
        return table.device
    return "cuda" if exchange.backends.get("cuda") == "nccl" else "cpu"


def _heights_by_parameter(collection: EmbeddingBagCollection) -> dict[str, list[int]]:
    heights: dict[str, list[int]] = {}
    for (name, _), height in zip(collection.places, collection.num_embeddings):
        heights.setdefault(name, []).append(height)
    return heights


def _check_unclaimed(heights: dict[str, list[int]], tables: dict[str, Parameter]) -> None:
    for name in heights:
        if name not in tables:
            raise ValueError(f"{name} is pruned or parametrized, expected a plain parameter")
        if shard_of(tables[name]) or is_dtensor(tables[name]):
            raise ValueError(f"{name} is sharded already")
        if updated_in_backward(tables[name]) or tables[name].grad is not None:
            raise ValueError(f"{name} is being trained; shard it before making the optimizer")


def _scatter(part: Tensor, whole: Tensor, layout: Layout, exchange: Exchange) -> None:
    """Fills `part` from the first rank's `whole`, which copies one rank's rows at a time."""
    prefer_huge_pages(part)
    for rank, size in enumerate(layout.sizes):
        sent, received, rows = [0] * layout.ranks, [0] * layout.ranks, part[:0]
        if layout.rank == 0:
            sent[rank], rows = size, layout.take(whole, rank).to(part.device)
        if layout.rank == rank:
            received[0] = size
        dist.all_to_all_single(part[: received[0]], rows, received, sent, exchange.group)


def _swap_all(parts: dict[Parameter, Parameter]) -> None:
    """Keeps each parameter's identity, so that no optimizer is left training a stale one."""
    swapped = []
    try:
        for table, part in parts.items():
            torch.utils.swap_tensors(table, part)
            swapped.append(table)
    except RuntimeError as error:
        for table in swapped:
            torch.utils.swap_tensors(table, parts[table])
        raise RuntimeError(
            "the whole tables are still in use, as by a DistributedDataParallel or by an output "
            "that awaits its backward pass: shard them first"
        ) from error


@functools.cache
def _sharded_class(kind: type) -> type:
    """A subclass keeps its own methods, and their `super()` finds the sharded ones."""
    if kind is EmbeddingBagCollection:
        return ShardedCollection
    return type(f"Sharded{kind.__name__}", (kind, ShardedCollection), {})


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)
    register_optimizer_step_pre_hook(_spare_dense_zeros)


@without_dynamo
def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if not (shards := [shard for param in params if (shard := shard_of(param))]):
        return
    # A checkpoint would keep one rank's part of another optimizer's state, and load it everywhere.
    if not isinstance(optimizer, RowSparseOptimizer):
        kind = type(optimizer)
        raise TypeError(
            f"a sharded table needs an optimizer of paddle_ops.optim, got "
            f"{kind.__module__}.{kind.__name__}"
        )
    _check_meshes(shards, params)


def _check_meshes(shards: Iterable[Shard], params: list[Any]) -> None:
    """fully_shard has no hook to check this in, so the model and the optimizer do."""
    for shard in shards:
        if shard.layout.ranks < dist.get_world_size():
            for mesh in {param.device_mesh for param in params if is_dtensor(param)}:
                shard.check_covers(mesh.mesh.flatten().tolist())


def _check_at_first_call(collection: ShardedCollection) -> None:
    """A layer does not know its model, which is the first module around it to be called."""
    own = weakref.ref(collection)

    @without_dynamo
    def check(module: Module, _: Any) -> None:
        layer = own()
        if layer is not None and any(other is layer for other in module.modules()):
            _check_meshes(layer.shards.values(), list(module.parameters()))
            handle.remove()

    handle = register_module_forward_pre_hook(check)
    weakref.finalize(collection, handle.remove)


@without_dynamo
def _spare_dense_zeros(optimizer: Optimizer, *_: Any) -> None:
    """torch's `get_state_dict` creates an optimizer's state by a step with zeros and `lr=0`.

    With a dense gradient, that step would take twice the memory that training does.
    """
    for group in () if optimizer.state else optimizer.param_groups:
        for part in filter(shard_of, group["params"]):
            grad = part.grad
            if grad is not None and not grad.is_sparse and group["lr"] == 0 and not grad.any():
                rows = part.new_empty(0, dtype=torch.int64)
                part.grad = SelectedRows(rows, grad[:0].clone(), len(part)).to_torch()

"""A rank's share of a table, and how that share or its optimizer state appears in a state dict."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from paddle_ops._core.torch_private import make_wrapper_subclass, no_torch_function
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.distributed.layout import Layout, Router

if TYPE_CHECKING:
    from torch.distributed.checkpoint import ChunkStorageMetadata
    from torch.distributed.checkpoint.metadata import MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem

aten = torch.ops.aten
_ROW_BY_ROW = (aten.detach, aten.clone, aten._to_copy, aten.empty_like, aten.zeros_like)


def _refuse_to_export(*_: Any) -> NoReturn:
    raise TypeError(
        "this rank holds only some rows of a sharded table, so saving or sharing it would lose "
        "the others: save with torch.distributed.checkpoint on every rank"
    )


def _refuse_to_checkpoint(*_: Any) -> NoReturn:
    raise TypeError(
        "a sharded table's parameter holds only this rank's rows, and a checkpoint would take "
        "them for the whole table: pass the model's state_dict() instead of its parameters"
    )


class Shard:
    """Says which rows a parameter holds, and which ranks hold the others."""

    def __init__(self, layout: Layout, group: dist.ProcessGroup | None) -> None:
        self.layout, self.group = layout, group
        self._routers: dict[torch.device, Router] = {}

    __reduce_ex__ = _refuse_to_export

    def __deepcopy__(self, _: object) -> Shard:
        return self

    def mark(self, part: Tensor) -> None:
        """torch.distributed.checkpoint looks for the last two on each tensor that it is given."""
        vars(part).update(
            _shard=self,
            __create_write_items__=_refuse_to_checkpoint,
            __create_chunk_list__=_refuse_to_checkpoint,
        )

    def router(self, device: torch.device) -> Router:
        if device not in self._routers:
            self._routers[device] = Router(self.layout, device)
        return self._routers[device]

    def check_group(self, exchange: Exchange) -> None:
        """The default group may have been made anew since."""
        if (exchange.rank, exchange.size) != (self.layout.rank, self.layout.ranks):
            raise RuntimeError(
                f"the table was sharded for rank {self.layout.rank} of {self.layout.ranks}, but "
                f"this is now rank {exchange.rank} of {exchange.size}"
            )

    def check_covers(self, ranks: Iterable[int]) -> None:
        """`ranks` are those that train the model's dense layers together."""
        own = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        if others := set(ranks).difference(own):
            raise ValueError(
                f"a table is sharded over the ranks {own}, but {sorted(others)} share the model's "
                "dense layers too, and nothing would keep their copy of the table in step: "
                "shard it over all of them"
            )

    def as_whole(self, part: Tensor) -> ShardedRows:
        return ShardedRows(part, self)

    def own_rows(self, name: str, saved: Tensor) -> Tensor:
        """This rank's part of a state dict's entry, which may be a whole tensor."""
        layout = self.layout
        if isinstance(saved, ShardedRows):
            if saved.shard.layout != layout:
                raise ValueError(
                    f"{name} is sharded as {saved.shard.layout}, expected {layout}; "
                    "torch.distributed.checkpoint moves rows between layouts"
                )
            return saved.part
        if saved.shape[:1] != (layout.height,):
            raise ValueError(f"{name} has shape {list(saved.shape)}, expected {layout.height} rows")
        return layout.take(saved, layout.rank)


class ShardedRows(Tensor):
    """Has the shape of the whole tensor, and shares memory with this rank's `part` of it.

    torch.distributed.checkpoint reads and writes that part in place, run by run.
    """

    part: Tensor
    shard: Shard
    __torch_function__ = no_torch_function  # type: ignore[assignment]
    # It has no memory of its own, and moving that to shared memory would crash.
    __reduce_ex__ = untyped_storage = _refuse_to_export

    def __new__(cls, part: Tensor, shard: Shard) -> ShardedRows:
        shape = shard.layout.height, *part.shape[1:]
        whole = make_wrapper_subclass(cls, shape, dtype=part.dtype, device=part.device)
        whole.part, whole.shard = part, shard
        return whole

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only what copying, moving and staging a state dict takes."""
        x, kwargs = args[0], kwargs or {}
        if func.overloadpacket in _ROW_BY_ROW:
            return cls(func(x.part, **kwargs), x.shard)
        if func is aten.new_empty.default and tuple(args[1]) == x.shape:
            return cls(func(x.part, x.part.shape, **kwargs), x.shard)
        if func is aten.copy_.default and isinstance(x, cls):
            func(x.part, x.shard.own_rows("the source", args[1]), *args[2:], **kwargs)
            return x
        raise NotImplementedError(
            f"{func} needs a whole table, but this rank holds only some of its rows: "
            "call full_tensor() on every rank"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedRows({len(self.part)} rows of {list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def full_tensor(self) -> Tensor:
        """A plain tensor with all the rows. Every rank must make the call."""
        layout, exchange = self.shard.layout, Exchange(self.shard.group, [self.part], slots=0)
        with exchange.sharing_errors():
            self.shard.check_group(exchange)
            backend, whole = exchange.backend_for(self.part), self.part.new_empty(self.shape)
        exchange.agree(f"a table {list(self.shape)} of {self.dtype} to gather over {backend}")
        for rank, size in enumerate(layout.sizes):
            part = self.part.contiguous() if rank == layout.rank else torch.empty_like(whole[:size])
            dist.broadcast(part, group=self.shard.group, group_src=rank)
            for run, rows in layout.split(part, rank):
                whole[run.start : run.stop] = rows
        return whole

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        rest = self.shape[1:]
        return [
            ChunkStorageMetadata(
                torch.Size([run.start, *[0] * len(rest)]), torch.Size([len(run), *rest])
            )
            # A table without rows must still be listed.
            for run in (self.shard.layout.runs if len(self) else [range(0)])
        ]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.part)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self.part[self.shard.layout.slices_by_start[index.offset[0]]]

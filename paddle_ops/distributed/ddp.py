"""Takes tables away from DistributedDataParallel, and averages copies in its backward pass."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from paddle_ops._core.torch_private import (
    at_end_of_backward,
    counts_joined_ranks,
    last_rank_to_join,
    tensors_in_output,
    waits_for_others,
    without_dynamo,
)
from paddle_ops.distributed.replicas import Replicas, replicas_among
from paddle_ops.rows.shards import shard_of


@functools.cache
def watch_wrappers() -> None:
    """From now on, each new DistributedDataParallel leaves our tables alone, however nested."""
    register_module_module_registration_hook(_on_new_submodule)


def _on_new_submodule(ddp: Module, name: str, model: Module | None) -> None:
    """The wrapper stores its model before it broadcasts the parameters and builds its reducer."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
        return
    owners = replicas_among(set(model.parameters()))
    tables = {replicas.tables[name] for replicas, names in owners for name in names}
    parts = {param for param in model.parameters() if shard_of(param)}
    ours = tables | parts
    if not ours:
        return
    if not any(p.requires_grad and p not in ours for p in model.parameters()):
        raise RuntimeError(  # A reducer without parameters would crash the process.
            "DistributedDataParallel is not needed for a model that trains only tables: "
            "they stay in step without it"
        )
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in ours]
    # The reducer spells a parameter of the root module with a leading dot.
    ddp.parameters_to_ignore.update(names, (f".{name}" for name in names))
    ranks = dist.get_process_group_ranks(ddp.process_group)
    for part in parts:
        shard_of(part).check_covers(ranks)
    for replicas, own in owners:  # As the wrapper does for the rest: one rank may have loaded them.
        if set(replicas.ranks) <= set(ranks):
            replicas.broadcast(replicas.ranks[0], own)
    if tables:
        _Link(ddp, model, tables)
    if parts:
        ddp.register_forward_pre_hook(_refuse_join)


@without_dynamo
def _refuse_join(ddp: DistributedDataParallel, _: Any) -> None:
    if waits_for_others(ddp):
        raise RuntimeError(
            "under join() a rank that has finished would stop serving its rows of a sharded "
            "table: give that rank empty batches instead"
        )


class _Link:
    """Follows one wrapper's passes. It refers to it weakly, so that `del` still frees it."""

    def __init__(self, ddp: DistributedDataParallel, model: Module, tables: set[Tensor]) -> None:
        self._ddp, self._tables = weakref.ref(ddp), tables
        self._owners: list[tuple[Replicas, list[str]]] = []
        self._expects_backward = self._is_queued = self._has_reduced = False
        ddp.register_forward_hook(self.after_forward)
        vars(ddp)["join_hook"] = self.join_hook
        for param in model.parameters():
            if param.requires_grad:
                hook = self._on_table_gradient if param in tables else self._on_dense_gradient
                weakref.finalize(ddp, param.register_post_accumulate_grad_hook(hook).remove)
        weakref.finalize(ddp, self._set_joining, False)

    def __getstate__(self) -> dict[str, Any]:
        return {"_ddp": None}

    def _wrapper(self) -> DistributedDataParallel:
        if self._ddp is None or (ddp := self._ddp()) is None:
            raise RuntimeError(
                "a copy of a DistributedDataParallel would not keep its tables in step: "
                "give its .module a TableSync, and wrap that again"
            )
        return ddp

    def find_owners(self) -> list[tuple[Replicas, list[str]]]:
        self._owners = replicas_among(self._tables)
        if sum(len(names) for _, names in self._owners) < len(self._tables):
            raise RuntimeError(
                "DistributedDataParallel leaves out a table that no TableSync has any more: "
                "wrap the model again"
            )
        return self._owners

    def _set_joining(self, is_joining: bool) -> None:
        for replicas, _ in self._owners:
            replicas.is_joining = is_joining

    @without_dynamo
    def after_forward(self, _: Module, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        ddp = self._wrapper()
        self.find_owners()
        self._set_joining(waits_for_others(ddp))
        self._expects_backward |= ddp.require_backward_grad_sync
        self._is_queued = self._has_reduced = False
        # Parameters' hooks can fire in the inner pass of a reentrant checkpoint, which ends early.
        for x in tensors_in_output(output):
            if x.grad_fn is not None:
                x.register_hook(self._queue)

    def _on_table_gradient(self, _: Tensor) -> None:
        for replicas, _names in self._owners:
            replicas.has_local_gradients = True

    def _on_dense_gradient(self, param: Tensor) -> None:
        self._has_reduced = self._expects_backward
        self._queue(param)

    def _queue(self, _: Tensor) -> None:
        if self._expects_backward and not self._is_queued:
            self._is_queued = True
            at_end_of_backward(self._after_backward)

    def _after_backward(self) -> None:
        self._is_queued = False
        if self._has_reduced:  # Not so after torch.autograd.grad, which the reducer ignores too.
            self._expects_backward = self._has_reduced = False
            for replicas, names in self._owners:
                replicas.average(names)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        ddp = self._wrapper()
        return _JoinHook(ddp, type(ddp).join_hook(ddp, **kwargs), self.find_owners())


class _JoinHook(JoinHook):
    """What a rank that has run out of inputs does for the tables, after the wrapper's own part."""

    def __init__(
        self, ddp: DistributedDataParallel, own: JoinHook, owners: list[tuple[Replicas, list[str]]]
    ) -> None:
        self._ddp, self._own, self._owners = ddp, own, owners

    def main_hook(self) -> None:
        self._own.main_hook()
        if self._ddp.require_forward_param_sync:  # The others are in a synchronised pass.
            share = 1 if counts_joined_ranks(self._ddp) else 0
            for replicas, names in self._owners:
                replicas.average(names, has_joined=True, share=share)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._own.post_hook(is_last_joiner)
        source = dist.get_global_rank(self._ddp.process_group, last_rank_to_join(self._ddp))
        for replicas, _ in self._owners:
            replicas.broadcast(source, replicas.tables)
            replicas.is_joining = False

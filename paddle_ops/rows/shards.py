"""Parameters that are split or copied over ranks, as optimizers and clipping see them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# What has to surround clipping. TableSync averages here what no backward pass has averaged.
around_clipping: list[Callable[[list[Tensor]], AbstractContextManager[None]]] = []


@contextmanager
def with_final_gradients(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Those of `params` that have a gradient once the ranks have put theirs together."""
    with ExitStack() as stack:
        for context in around_clipping:
            stack.enter_context(context(params))
        yield [param for param in params if param.grad is not None]


def shard_of(param: Tensor) -> Any:
    """The `Shard` of distributed/shard.py, if `param` is this rank's part of a sharded table."""
    return getattr(param, "_shard", None)


def with_whole_shapes(saved: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """An optimizer's state dict, in which the state of a sharded table says which rows it holds."""
    for group, saved_group in zip(groups, saved["param_groups"]):
        for param, key in zip(group["params"], saved_group["params"]):
            if (shard := shard_of(param)) and key in saved["state"]:
                saved["state"][key] = {
                    name: shard.as_whole(x) if isinstance(x, Tensor) and x.dim() else x
                    for name, x in saved["state"][key].items()
                }
    return saved


def own_rows(name: str, saved: Tensor, param: Tensor) -> Tensor:
    """What this rank keeps of a checkpoint's tensor that has a row for each of the parameter's."""
    return shard.own_rows(name, saved) if (shard := shard_of(param)) else saved


def is_dtensor(x: Any) -> bool:
    # Importing DTensor takes a second, and there is none before someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def local(x: Any) -> Any:
    """This rank's part of a DTensor, on the same memory. Anything else is returned as it is."""
    return x.to_local() if is_dtensor(x) else x


def local_gradient(param: Any) -> Tensor:
    """The gradient of `local(param)`. Sums that a DTensor has put off are taken first."""
    if is_dtensor(param.grad) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return local(param.grad)


def splitting_groups(param: Any) -> tuple[dist.ProcessGroup, ...]:
    """The process groups whose ranks hold different parts of the parameter."""
    if shard := shard_of(param):
        group: Any = shard.group or dist.group.WORLD
        return (group,)
    if not is_dtensor(param):
        return ()
    groups = zip(param.device_mesh.get_all_groups(), param.placements)
    return tuple(group for group, placement in groups if not placement.is_replicate())


def one_per_row(param: Any, value: complex, dtype: torch.dtype) -> Tensor:
    """A new tensor `[height]`, split over the ranks as the parameter's rows are."""
    part = local(param).new_full(local(param).shape[:1], value, dtype=dtype)
    if not is_dtensor(param):
        return part
    if any(getattr(placement, "dim", 0) != 0 for placement in param.placements):
        raise NotImplementedError(
            f"rowwise=True needs whole rows on each rank, but a parameter has {param.placements}"
        )
    shape = param.shape[:1]
    return type(param).from_local(
        part, param.device_mesh, param.placements, shape=shape, stride=(1,) * len(shape)
    )


def norms_over_ranks(
    norms: Tensor, groups: tuple[dist.ProcessGroup, ...], norm_type: float
) -> Tensor:
    """The norms `[n]` of whole tensors, from those of this rank's parts."""
    for group in groups:
        parts = [torch.empty_like(norms) for _ in range(group.size())]
        dist.all_gather(parts, norms, group)
        norms = torch.linalg.vector_norm(torch.stack(parts), norm_type, dim=0)
    return norms


def replicated_like(x: Tensor, others: list[Any]) -> Tensor:
    """`x` as a DTensor if all of `others` are DTensors on one mesh, as torch's results then are."""
    if all(map(is_dtensor, others)) and len({other.device_mesh for other in others}) == 1:
        return type(others[0]).from_local(x, others[0].device_mesh)
    return x

"""What vmap does with a call: fold the batch into one larger call, or else loop over it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paddle_ops._core.torch_private import pytree


class Samples(NamedTuple):
    """A vmapped call's batch. The tensors that `names` lists have it as their first dimension."""

    size: int
    names: frozenset[str]

    def only(self, *names: str) -> bool:
        return self.names <= set(names)

    def of(self, call: Any, name: str) -> Any:
        """A field with the batch in front, even if all samples share it."""
        x = getattr(call, name)
        return x if x is None or name in self.names else x.expand(self.size, *x.shape)


def fold_into_columns(call: Any, samples: Samples, dims: Mapping[str, int], result_dim: int) -> Any:
    """For operators that treat all dimensions of these fields from `dims[name]` on alike."""
    if not samples.only(*dims):
        return None
    batched = {name: samples.of(call, name) for name in dims}
    folded = {name: x.movedim(0, dims[name]) for name, x in batched.items() if x is not None}
    return pytree.tree_map(lambda x: x.movedim(result_dim, 0), call.but(**folded).apply())


def fold_into_sequences(call: Any, samples: Samples, name: str, **changes: Any) -> Tensor | None:
    """For operators from the packed rows `name` to as many rows, sequence by sequence."""
    if not samples.only(name):
        return None
    x, offsets = getattr(call, name), call.offsets
    # Every copy starts where the one before really ends, so bad offsets stay bad.
    starts = torch.arange(samples.size, device=offsets.device)[:, None] * offsets[-1]
    joined = torch.cat([offsets[:1], (offsets[1:] + starts).flatten()])
    result = call.but(**{name: x.flatten(0, 1)}, offsets=joined, **changes).apply()
    return result.unflatten(0, x.shape[:2])


def _loop(cls: Any, size: int, arguments: list[Any], dims: list[int | None]) -> Any:
    def samples(x: Any, dim: int | None) -> Any:
        if dim is None:
            return [x] * max(size, 1)
        # An empty batch still runs once, for the shape of the result.
        return x.unbind(0) if size else [x.sum(0, dtype=x.dtype)]

    def stack(*parts: Tensor) -> Tensor:
        if any(part.shape != parts[0].shape for part in parts):
            raise RuntimeError(
                f"vmap cannot batch {cls.op}: the size of its result depends on the data, "
                "and differs between samples"
            )
        return torch.stack(parts)[:size]

    results = [cls.op(*sample) for sample in zip(*map(samples, arguments, dims))]
    return pytree.tree_map(stack, *results)


def vmap_rule(cls: Any, info: Any, in_dims: tuple[int | None, ...], *given: Any) -> Any:
    arguments = cls.schema.complete(given)
    dims = [*in_dims, *[None] * (len(arguments) - len(in_dims))]
    arguments = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(arguments, dims)]
    names = frozenset(name for (name, _), dim in zip(cls.schema.arguments, dims) if dim is not None)
    result = None
    if info.batch_size:
        result = cls.schema.unflatten(arguments).fold(Samples(info.batch_size, names))
    if result is None:
        result = _loop(cls, info.batch_size, arguments, dims)
    return result, pytree.tree_map(lambda _: 0, result)

"""Many embedding tables behind one call."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from paddle_ops._core.autocast import to_match
from paddle_ops._core.checks import (
    as_int,
    check_device,
    check_floats,
    check_integers,
    check_like,
    choose,
)
from paddle_ops._core.modes import needs_derivative
from paddle_ops._core.torch_private import without_dynamo
from paddle_ops.nn.parameters import Device
from paddle_ops.rows.draw import fill_normal_
from paddle_ops.rows.pages import prefer_huge_pages
from paddle_ops.segments.checked import jagged_parts, offsets_for_kernels
from paddle_ops.sparse.bag import MODES
from paddle_ops.sparse.features import FeatureGroup, list_features
from paddle_ops.sparse.lookup import pool_rows


def _in_order(name: str, given: Any) -> list[Any]:
    """A set has no order to number tables by, and a dict would give its keys."""
    if not isinstance(given, Iterable) or isinstance(given, set | frozenset | Mapping):
        raise TypeError(f"{name} must be a list, got {type(given).__name__}")
    return list(given)


def _sizes(name: str, given: Any) -> tuple[int, ...]:
    listed = _in_order(name, given)
    if not listed:
        raise ValueError(f"{name} is empty, expected at least one entry")
    return tuple(as_int(f"{name}[{i}]", size, least=0) for i, size in enumerate(listed))


def check_keys(input: Any, count: int) -> None:
    """Offsets alone cannot tell 4 features of 3 samples from 2 features of 6."""
    if hasattr(input, "keys") and (keys := len(input.keys())) != count:
        raise ValueError(f"input has {keys} keys, expected one for each of the {count} features")


class EmbeddingBagCollection(torch.nn.Module):
    """Pools a bag of ids for each sample and feature, from that feature's table.

    The tables of one width `D` lie one after another in the parameter `weight_<D>`, whose gradient
    is row-sparse. They start from N(0, 1).

    Args:
        num_embeddings: the height of each table.
        embedding_dim: one width for all tables, or one for each.
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        features: the table that each feature reads. By default, feature `f` reads table `f`.

    >>> tables = EmbeddingBagCollection([10, 3], [4, 2], features=[0, 1, 0])
    >>> out = tables(torch.tensor([[9, 2, 0], [5, 0, 5]]))
    >>> out.shape, torch.equal(out[0, 4:6], tables.table(1)[2])
    (torch.Size([2, 10]), True)
    """

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int | Sequence[int],
        mode: str = "sum",
        *,
        features: Sequence[int] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        choose("mode", mode, MODES)
        self.mode, self.num_embeddings = mode, _sizes("num_embeddings", num_embeddings)
        count = len(self.num_embeddings)
        if not isinstance(embedding_dim, Iterable):
            embedding_dim = [as_int("embedding_dim", embedding_dim, least=0)] * count
        self.embedding_dims = _sizes("embedding_dim", embedding_dim)
        if len(self.embedding_dims) != count:
            raise ValueError(
                f"embedding_dim has {len(self.embedding_dims)} widths, expected one for each of "
                f"the {count} tables"
            )
        self.features = _sizes("features", range(count) if features is None else features)
        for i, table in enumerate(self.features):
            if table >= count:
                raise ValueError(f"features[{i}] is {table}, expected a table in [0, {count})")
        for width, height in self._lay_out().items():
            weight = torch.empty(height, width, device=device, dtype=dtype)
            check_floats("each table", weight)
            self.register_parameter(f"weight_{width}", torch.nn.Parameter(weight))
        self.reset_parameters()

    def _lay_out(self) -> dict[int, int]:
        """Places the tables and groups the features. Returns the joined height for each width."""
        heights: dict[int, int] = {}
        self.places: list[tuple[str, int]] = []  # Each table's parameter, and its first row there.
        for height, width in zip(self.num_embeddings, self.embedding_dims):
            self.places.append((f"weight_{width}", heights.setdefault(width, 0)))
            heights[width] += height
        widths = [self.embedding_dims[table] for table in self.features]
        read = list(dict.fromkeys(widths))
        self.groups = []
        for width in read:
            own = {f: table for f, table in enumerate(self.features) if widths[f] == width}
            layout = json.dumps(
                [(f, self.places[t][1], self.num_embeddings[t]) for f, t in own.items()]
            )
            name, are_apart = f"weight_{width}", all(a < b for a, b in pairwise(own.values()))
            self.groups.append(
                FeatureGroup(name, heights[width], tuple(own), len(widths), layout, are_apart)
            )
        # The group and the columns of each run of features that have one width.
        self._runs = [(read.index(width), sum(run)) for width, run in groupby(widths)]
        return heights

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: x for name, x in state.items() if name not in ("places", "groups", "_runs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lay_out()

    def get_extra_state(self) -> Tensor:
        """An empty tensor `[0, a checksum of the tables' sizes]`, for the state dict.

        torch.distributed.checkpoint loads in place, and compares only shapes before it writes.
        """
        sizes = json.dumps([self.num_embeddings, self.embedding_dims])
        return torch.empty(0, zlib.crc32(sizes.encode()), dtype=torch.int64, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if isinstance(state, Tensor) and state.shape != self.get_extra_state().shape:
            raise ValueError(
                "the checkpoint's tables differ in their sizes or their order from this "
                f"collection's, which have the heights {list(self.num_embeddings)} and the widths "
                f"{list(self.embedding_dims)}"
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # torch would check this, or miss it, only after it has copied the tables.
        self.set_extra_state(state_dict.setdefault(f"{prefix}_extra_state", self.get_extra_state()))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            prefer_huge_pages(weight)
            fill_normal_(weight)

    def extra_repr(self) -> str:
        return (
            f"{list(self.num_embeddings)}, {list(self.embedding_dims)}, mode={self.mode!r}, "
            f"features={list(self.features)}"
        )

    def table(self, index: int) -> Tensor:
        """A detached view `[height, D]` of one table, to read or to fill.

        >>> EmbeddingBagCollection([10, 3], 2).table(1).zero_().shape
        torch.Size([3, 2])
        """
        name, first = self.places[index]
        return getattr(self, name).detach().narrow(0, first, self.num_embeddings[index])

    @classmethod
    def from_bags(
        cls, bags: Iterable[torch.nn.EmbeddingBag], *, features: Sequence[int] | None = None
    ) -> Self:
        """A collection with copies of these layers' tables. They must be alike but for their sizes.

        >>> EmbeddingBagCollection.from_bags([torch.nn.EmbeddingBag(10, 4)], features=[0, 0])
        EmbeddingBagCollection([10], [4], mode='mean', features=[0, 0])
        """
        bags = _in_order("bags", bags)
        _check_bags(bags)
        first, (heights, widths) = bags[0], zip(*(bag.weight.shape for bag in bags))
        like = first.weight
        self = cls(heights, widths, first.mode, features=features, device="meta", dtype=like.dtype)
        for weight in self.to_empty(device=like.device).parameters():
            prefer_huge_pages(weight)
        for index, bag in enumerate(bags):
            self.table(index).copy_(bag.weight.detach())
        return self.requires_grad_(like.requires_grad)

    def to_bags(self) -> list[torch.nn.EmbeddingBag]:
        """A copy of each table, as a `torch.nn.EmbeddingBag` with sparse gradients if it can be.

        >>> EmbeddingBagCollection([10, 3], [4, 2]).to_bags()
        [EmbeddingBag(10, 4, mode='sum'), EmbeddingBag(3, 2, mode='sum')]
        """
        return [
            torch.nn.EmbeddingBag.from_pretrained(
                self.table(index).clone(),
                freeze=not getattr(self, name).requires_grad,
                mode=self.mode,
                sparse=self.mode != "max",
            )
            for index, (name, _) in enumerate(self.places)
        ]

    def parse(
        self, input: Any, offsets: Tensor | None, per_sample_weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Checks forward's arguments. Gives the ids, their int64 offsets and flat weights."""
        like, count = getattr(self, self.groups[0].name), len(self.features)
        weights = per_sample_weights
        is_jagged = isinstance(input, Tensor) and input.is_nested
        if is_jagged or (not isinstance(input, Tensor) and hasattr(input, "offsets")):
            if offsets is not None:
                raise ValueError("input has its own offsets, so offsets must be None")
            check_keys(input, count)
            if isinstance(weights, Tensor) and weights.is_nested:
                if not is_jagged or weights.shape != input.shape:
                    raise ValueError("jagged per_sample_weights must share the offsets of input")
                weights = weights.values()
            input, offsets = (
                jagged_parts("input", input) if is_jagged else (input.values(), input.offsets())
            )
        check_integers("input", input, (1, 2))
        check_device("input", input, like.device)
        if input.dim() == 2:
            if offsets is not None:
                raise ValueError("a 2-D input has one id for each feature, so offsets must be None")
            if input.shape[1] != count:
                raise ValueError(
                    f"input has shape {list(input.shape)}, expected a column for each of the "
                    f"{count} features"
                )
        elif offsets is None:
            raise ValueError("a 1-D input needs offsets")
        else:
            offsets = offsets_for_kernels(offsets, input.shape[0], input.device)
            if (offsets.shape[0] - 1) % count:
                raise ValueError(
                    f"offsets has {offsets.shape[0]} entries, expected {count} * B + 1 for "
                    f"{count} features and B samples"
                )
        if weights is not None:
            if self.mode != "sum":
                raise NotImplementedError(f"per_sample_weights needs mode 'sum', got {self.mode!r}")
            weights = to_match(weights, like)
            check_like("per_sample_weights", weights, like, input.shape)
            weights = weights.flatten()
        return input, offsets, weights

    def join(self, pooled: Sequence[Tensor]) -> Tensor:
        """The output, from each group's pooled bags `[B * its features, D]`."""
        outs = [
            x.reshape(x.shape[0] // len(group.numbers), len(group.numbers) * x.shape[1])
            for x, group in zip(pooled, self.groups)
        ]
        if len(outs) == 1:
            return outs[0]
        pieces = [
            iter(out.split([columns for owner, columns in self._runs if owner == index], 1))
            for index, out in enumerate(outs)
        ]
        return torch.cat([next(pieces[owner]) for owner, _ in self._runs], 1)

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Gives `[B, the sum of the features' widths]`.

        Args:
            input: `[B, F]`, with one id for each feature. Or flat ids, feature after feature, with
                `offsets [F * B + 1]`. Or an object whose `values()` and `offsets()` are these two.
            per_sample_weights: shaped like the ids, for "sum".
        """
        if torch.compiler.is_dynamo_compiling() and needs_derivative(*self.parameters()):
            torch._dynamo.graph_break(msg="the size of a sparse gradient depends on the data")
            return _look_up_uncompiled(self, input, offsets, per_sample_weights)
        return _look_up(self, input, offsets, per_sample_weights)


def _look_up(layer: EmbeddingBagCollection, *arguments: Any) -> Tensor:
    ids, offsets, weights = layer.parse(*arguments)
    pooling, pooled = choose("mode", layer.mode, MODES), []
    for group in layer.groups:
        table = getattr(layer, group.name)
        check_floats(group.name, table, (2,))
        bags, listed = list_features(ids, offsets, weights, group, table.shape[0])
        features = len(group.numbers) if group.are_apart else 1
        pooled.append(pool_rows(table, listed, bags, pooling, features))
    return layer.join(pooled)


_look_up_uncompiled = without_dynamo(_look_up)


def _check_bags(bags: list[torch.nn.EmbeddingBag]) -> None:
    """Refuses layers that a collection would compute or train differently."""
    if not bags:
        raise ValueError("bags is empty, expected at least one layer")
    seen: dict[Tensor, int] = {}
    for i, bag in enumerate(bags):
        if not isinstance(bag, torch.nn.EmbeddingBag):
            raise TypeError(f"bags[{i}] is a {type(bag).__name__}, expected an EmbeddingBag")
        if bag.padding_idx is not None or bag.max_norm is not None or bag.scale_grad_by_freq:
            raise NotImplementedError(
                f"bags[{i}] has padding_idx, max_norm or scale_grad_by_freq, which a collection "
                "does not support"
            )
        if seen.setdefault(bag.weight, i) != i:
            raise ValueError(
                f"bags[{seen[bag.weight]}] and bags[{i}] share their table; list it once, and name "
                "it twice in `features`"
            )
        for name in ("mode", "dtype", "device", "requires_grad"):
            own, first = (getattr(x if name == "mode" else x.weight, name) for x in (bag, bags[0]))
            if own != first:
                raise ValueError(f"bags[{i}] has {name} {own}, but bags[0] has {first}")

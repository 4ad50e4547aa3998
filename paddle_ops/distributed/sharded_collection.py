"""What an EmbeddingBagCollection turns into when each rank holds only some of its rows."""

from __future__ import annotations

import zlib
from typing import Any, NoReturn

import torch
from torch import Tensor

from paddle_ops._core.checks import choose
from paddle_ops._core.modes import needs_derivative
from paddle_ops._core.torch_private import without_dynamo
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.distributed.fetch import Lookup, Request, Route, fetch, make_request
from paddle_ops.distributed.shard import Shard
from paddle_ops.nn.collection import EmbeddingBagCollection
from paddle_ops.rows.draw import fill_normal_, new_seed
from paddle_ops.rows.pages import prefer_huge_pages
from paddle_ops.rows.shards import is_dtensor
from paddle_ops.segments.checked import checked_offsets
from paddle_ops.sparse.bag import MODES
from paddle_ops.sparse.features import list_features
from paddle_ops.sparse.products import reduce_products


def draw_rows_(part: Tensor, shard: Shard) -> None:
    """Takes from torch's generator what the unsharded parameter would, on every rank."""
    if not part.is_meta and shard.layout.height * part.shape[1] > 0:
        prefer_huge_pages(part)
        fill_normal_(part, shard.layout.runs, new_seed())


class ShardedCollection(EmbeddingBagCollection):
    """Its parameters hold this rank's rows. In its state dict they have the whole shapes."""

    shards: dict[str, Shard]  # By the name of the parameter.
    number: int  # Tells this collection from the others, and is the same on all ranks.
    lookups: int

    def mark_parameters(self) -> None:
        """Optimizers, clipping and DistributedDataParallel know a part by this mark."""
        for name, shard in self.shards.items():
            shard.mark(getattr(self, name))

    # Each of the next three can put a new parameter in the place of a marked one.
    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.mark_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.mark_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("shards", ()):
            return super().__setattr__(name, value)
        if is_dtensor(value):
            raise ValueError(f"{name} is sharded already: name it in fully_shard's ignored_params")
        if (shape := getattr(value, "shape", None)) != getattr(self, name).shape:
            raise ValueError(
                f"{name} holds this rank's rows, {getattr(self, name).shape}, but got {shape}; "
                "load_state_dict takes whole tables"
            )
        super().__setattr__(name, value)
        self.mark_parameters()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, shard in self.shards.items():
            destination[prefix + name] = shard.as_whole(destination[prefix + name].detach())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, shard in self.shards.items():
            if isinstance(saved := state_dict.get(key := prefix + name), Tensor):
                state_dict[key] = shard.own_rows(key, saved)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reset_parameters(self) -> None:
        for name, shard in self.shards.items():
            draw_rows_(getattr(self, name), shard)

    def table(self, index: int) -> NoReturn:
        raise RuntimeError(
            "no rank holds a sharded table whole: read it with to_bags(), or fill it with "
            "load_state_dict"
        )

    def to_bags(self) -> list[torch.nn.EmbeddingBag]:
        """Every rank must make the call, and gets whole copies."""
        sizes = self.num_embeddings, self.embedding_dims
        whole = EmbeddingBagCollection(*sizes, self.mode, device="meta")
        for name, shard in self.shards.items():
            part = getattr(self, name)
            rows = shard.as_whole(part.detach()).full_tensor()
            setattr(whole, name, torch.nn.Parameter(rows, part.requires_grad))
        return whole.to_bags()

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """As without sharding, but every rank must make the call, if only with an empty batch."""
        return _look_up(self, input, offsets, per_sample_weights)


@without_dynamo
def _look_up(layer: ShardedCollection, *arguments: Any) -> Tensor:
    parts = [getattr(layer, group.name) for group in layer.groups]
    shards = [layer.shards[group.name] for group in layer.groups]
    exchange = Exchange(shards[0].group, parts, slots=1 + len(parts))
    with exchange.sharing_errors():
        shards[0].check_group(exchange)
        pooling = choose("mode", layer.mode, MODES)
        kinds = ", ".join(_describe(part, exchange) for part in parts)
        requests, weights = _make_requests(layer, *arguments)
    name = f"lookup {layer.lookups} in collection {layer.number}"
    own_entries = [sum(request.bags.nnz for request in requests)] * exchange.size
    entries, *served = exchange.trade(
        f"{name} ({kinds})", [own_entries, *(request.counts for request in requests)]
    )
    if layer.lookups == 0:
        _refuse_equal_draws(layer, parts, shards)
    layer.lookups += 1
    routes = []
    for part, shard, request, counts in zip(parts, shards, requests, served):
        places = exchange.all_to_all(request.places, request.counts, counts)
        rows = places.sub_(shard.router(part.device).first_place)
        routes.append(Route(request.counts, counts, rows))
    fetched = fetch(Lookup(exchange, name, sum(entries), routes), parts)
    pooled = [
        reduce_products(listed if listed is None else listed.to(rows), rows, pooling, request.bags)
        for rows, listed, request in zip(fetched, weights, requests)
    ]
    return layer.join([x.to(part.dtype) for x, part in zip(pooled, parts)])


def _refuse_equal_draws(layer: ShardedCollection, parts: list[Tensor], shards: list[Shard]) -> None:
    """With one seed, `torch.nn.init` gives every rank's part the same rows."""
    exchange = Exchange(shards[0].group, parts, slots=len(parts))
    marks = [_mark_of_draw(part, shard) for part, shard in zip(parts, shards)]
    for group, seen in zip(layer.groups, exchange.agree("the first rows", marks)):
        if len(seen) > 1 and len(set(seen)) == 1 and seen[0] >= 0:
            raise ValueError(
                f"every rank's part of {group.name} starts with the same rows, as when "
                "torch.nn.init draws them with one seed: give each rank a seed of its own, or "
                "scale the N(0, 1) values of reset_parameters()"
            )


def _mark_of_draw(part: Tensor, shard: Shard) -> int:
    """A checksum of the first rows, or -1 if they are too few or too regular to be random."""
    # torch draws the last few numbers anew, and the ranks' parts can differ in length.
    rows = [tuple(row) for row in part[: min(min(shard.layout.sizes) // 2, 32)].tolist()]
    return zlib.crc32(repr(rows).encode()) if len(set(rows)) > max(len(rows) // 2, 3) else -1


def _describe(part: Tensor, exchange: Exchange) -> str:
    kind = "with" if needs_derivative(part) else "without"
    return f"{part.dtype} over {exchange.backend_for(part)} {kind} gradients"


def _make_requests(
    layer: ShardedCollection, *arguments: Any
) -> tuple[list[Request], list[Tensor | None]]:
    """For each group of features, the rows that it needs and its `per_sample_weights`."""
    ids, offsets, given_weights = layer.parse(*arguments)
    if not ids.is_cpu:
        check_and_wait(layer, ids, offsets)
    requests, weights = [], []
    for group in layer.groups:
        bags, listed = list_features(ids, offsets, given_weights, group, group.height)
        if offsets is not None and len(layer.groups) > 1:  # The other groups' ids left slack.
            assert bags.indices is not None
            count = int(bags.offsets[-1])
            bags = bags._replace(indices=bags.indices[:count])
            listed = None if listed is None else listed[:count]
        requests.append(make_request(bags, layer.shards[group.name].router(ids.device)))
        weights.append(listed)
    return requests, weights


def check_and_wait(layer: EmbeddingBagCollection, ids: Tensor, offsets: Tensor | None) -> None:
    """Raises as the CPU would. After a device assertion this rank could not tell the others."""
    heights = torch.tensor([layer.num_embeddings[t] for t in layer.features], device=ids.device)
    if offsets is not None:
        offsets = checked_offsets(offsets, len(ids), "offsets")
        counts = offsets.diff().unflatten(0, (len(heights), -1)).sum(1)
        heights = heights.repeat_interleave(counts, output_size=len(ids))
    if ((ids < 0) | (ids >= heights)).any():
        offsets = None if offsets is None else offsets.cpu()
        for group in layer.groups:
            list_features(ids.cpu(), offsets, None, group, group.height)

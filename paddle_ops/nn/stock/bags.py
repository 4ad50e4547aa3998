"""Embedding bags in stock operators, which `quantize_dynamic` gets right or leaves alone.

It converts every module whose type is exactly `torch.nn.EmbeddingBag`, to one that sums whatever
the mode was, knows no padding, and loses a row of a 2-D input under `include_last_offset`. So only
plain sums have that type here.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter

from paddle_ops.nn.collection import EmbeddingBagCollection, check_keys
from paddle_ops.nn.parameters import as_parameter
from paddle_ops.nn.stock.segments import lengths_of, number_rows, take
from paddle_ops.segments.checked import jagged_parts


class UnquantizedBag(torch.nn.EmbeddingBag):
    """For what no sum can give."""


def _torch_bag(kind: type, weight: Parameter | None, **options: Any) -> Any:
    assert weight is not None
    bag = kind(*weight.shape, device="meta", **options)
    bag.weight = weight
    return bag


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    """A quantized bag refuses strided ids, and misreads strided weights."""
    return [None if x is None else x.contiguous() for x in tensors]


class StockEmbeddingBag(Module):
    """A mean, or a sum that is not plain, as a weighted sum by the layer `sums`."""

    def __init__(self, weight: Parameter | None, mode: str, **options: Any) -> None:
        super().__init__()
        self.mode, self.padding_idx = mode, options.pop("padding_idx", None)
        self.include_last_offset = options.pop("include_last_offset", False)
        self.sums = _torch_bag(
            torch.nn.EmbeddingBag, weight, mode="sum", include_last_offset=True, **options
        )
        self.num_embeddings, self.embedding_dim = self.sums.weight.shape
        # A quantized `sums` has no tensor that tells its dtype.
        self.register_buffer("one", self.sums.weight.new_ones(()), persistent=False)

    @property
    def weight(self) -> Any:
        return self.sums.weight

    def forward(
        self: Any,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        weights = per_sample_weights
        if weights is not None and self.mode != "sum":
            raise NotImplementedError(f"per_sample_weights needs mode 'sum', got {self.mode!r}")
        if input.is_nested:
            input, offsets = jagged_parts("input", input)
            weights = None if weights is None else weights.values()
        elif input.dim() == 2:
            offsets = torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
        elif offsets is None:
            raise ValueError("a 1-D input needs offsets")
        elif not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), input.shape[0])])
        ids, offsets = input.flatten().long(), offsets.to(input.device, torch.int64)
        weights, bounds = None if weights is None else weights.flatten(), offsets
        if self.padding_idx is not None:
            counts = ids != self.padding_idx
            weights = counts * self.one if weights is None else torch.where(counts, weights, 0.0)
            bounds = take(F.pad(counts.long().cumsum(0), (1, 0)), offsets)
        out = self.sums(*_contiguous(ids, offsets, weights))
        return out / lengths_of(bounds).clamp(min=1)[:, None] if self.mode == "mean" else out

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}, padding_idx={self.padding_idx}"


def _bag(weight: Parameter | None, mode: str, **options: Any) -> Module:
    if mode == "max" or options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        return _torch_bag(UnquantizedBag, weight, mode=mode, **options)
    if (
        mode == "sum"
        and options.get("padding_idx") is None
        and not options.get("include_last_offset")
    ):
        return _torch_bag(torch.nn.EmbeddingBag, weight, mode=mode, **options)
    return StockEmbeddingBag(weight, mode, **options)


def stock_bag(bag: torch.nn.EmbeddingBag) -> Module:
    names = "max_norm norm_type scale_grad_by_freq include_last_offset padding_idx"
    options = {name: getattr(bag, name) for name in names.split()}
    sparse = bag.sparse and bag.mode != "max"  # torch has no sparse gradient for a maximum.
    return _bag(as_parameter(bag, "weight"), bag.mode, sparse=sparse, **options)


class _Features(Module):
    """The features of one width, which read one joined table."""

    def __init__(self, layer: EmbeddingBagCollection, name: str) -> None:
        super().__init__()
        weight: Any = as_parameter(layer, name)
        self.bag = _bag(weight, layer.mode, sparse=layer.mode != "max")
        self.numbers = [f for f, t in enumerate(layer.features) if layer.places[t][0] == name]
        self.height = weight.shape[0]
        columns = {
            "own": [f in self.numbers for f in range(len(layer.features))],
            "firsts": [layer.places[t][1] for t in layer.features],
            "heights": [layer.num_embeddings[t] for t in layer.features],
            "chosen": self.numbers,
        }
        for key, column in columns.items():
            self.register_buffer(key, torch.tensor(column, device=weight.device), persistent=False)

    def _rows(self: Any, ids: Tensor, features: Tensor) -> Tensor:
        """An id beyond its table stays beyond the joined one, for the lookup to refuse."""
        is_inside = (ids >= 0) & (ids < take(self.heights, features))
        return torch.where(is_inside, ids + take(self.firsts, features), self.height)

    def forward(
        self: Any, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> dict[int, Tensor]:
        """`[B, D]` for each feature."""
        if offsets is None:
            rows = self._rows(ids.index_select(1, self.chosen), self.chosen).T.flatten()
            weights = None if weights is None else weights.index_select(1, self.chosen).T.flatten()
            starts = torch.arange(rows.shape[0], device=ids.device)
            pooled = self.bag(*_contiguous(rows, starts, weights))
            pooled = pooled.view(len(self.numbers), ids.shape[0], pooled.shape[1])
            return dict(zip(self.numbers, pooled.unbind()))
        # Other features' ids read row 0 and are dropped later, so that no size depends on data.
        count = self.own.shape[0]
        samples = (offsets.shape[0] - 1) // count
        starts = take(offsets, torch.arange(count + 1, device=ids.device) * samples)
        features, _ = number_rows(starts, ids.shape[0])
        rows = torch.where(take(self.own, features), self._rows(ids, features), 0)
        pooled = self.bag(*_contiguous(rows, offsets[:-1], weights))
        pooled = pooled.view(count, samples, pooled.shape[1])
        return {f: pooled[f] for f in self.numbers}


class StockEmbeddingBagCollection(Module):
    def __init__(self, layer: EmbeddingBagCollection) -> None:
        super().__init__()
        self.groups = torch.nn.ModuleList(_Features(layer, group.name) for group in layer.groups)
        self.mode, self.features = layer.mode, layer.features
        self.num_embeddings, self.embedding_dims = layer.num_embeddings, layer.embedding_dims

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weights, count = per_sample_weights, len(self.features)
        if not isinstance(input, Tensor) or input.is_nested:
            check_keys(input, count)
            input, offsets = input.values(), input.offsets()
            weights = weights.values() if weights is not None and weights.is_nested else weights
        if offsets is None and input.shape[1:] != (count,):
            raise ValueError(
                f"input has shape {list(input.shape)}, expected [B, {count}] or offsets"
            )
        offsets = None if offsets is None else offsets.to(input.device, torch.int64)
        pooled = {}
        for group in self.groups:
            pooled.update(group(input.long(), offsets, weights))
        return torch.cat([pooled[f] for f in range(count)], 1)

"""Embedding bags: a sparse product whose pattern is a batch of ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_match
from paddle_ops._core.checks import (
    as_int,
    check_device,
    check_entry_count,
    check_floats,
    check_integers,
    check_like,
    choose,
)
from paddle_ops._core.library import entry
from paddle_ops._core.modes import (
    needs_derivative,
)
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops._core.torch_private import without_dynamo
from paddle_ops.segments.checked import jagged_parts, offsets_for_kernels
from paddle_ops.segments.layout import Pooling, Segments, poolings
from paddle_ops.sparse.lookup import hands_over_terms, pool_rows
from paddle_ops.sparse.products import Spmm

MODES = poolings("sum", "mean", "max")

_pattern, _bag, _bag_max = entry("bag_pattern"), entry("embedding_bag"), entry("embedding_bag_max")


def _bag_count(ids: Tensor, offsets: Tensor | None, includes_last: bool) -> int:
    return ids.shape[0] if offsets is None else offsets.shape[0] - int(includes_last)


@operator("bag_pattern", results=3)
class BagPattern(Operator):
    """The offsets, indices and order of bags. Padding follows the last, and needs the order."""

    ids: Tensor
    offsets: Tensor | None
    includes_last: bool
    padding: SymInt | None
    height: SymInt

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        return _pattern(self.ids, self.offsets, self.includes_last, self.padding, self.height)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        ids, count = self.ids, _bag_count(self.ids, self.offsets, self.includes_last)
        return (
            ids.new_empty(count + 1, dtype=torch.int64),
            ids.new_empty(ids.numel(), dtype=torch.int32),
            ids.new_empty(0 if self.padding is None else ids.numel(), dtype=torch.int32),
        )


@operator("embedding_bag")
class Bag(Operator):
    """The sum or mean of each bag. Its derivatives are those of the same sparse product."""

    table: Tensor
    weights: Tensor | None
    ids: Tensor
    offsets: Tensor | None
    includes_last: bool
    padding: SymInt | None
    pooling: int
    sparse_grad: bool

    linear_in = (("table",), ("weights",))

    def run(self) -> Any:
        bags = self.ids, self.offsets, self.includes_last, self.padding
        return _bag(self.weights, self.table, self.pooling, *bags)

    def fake(self) -> Any:
        count = _bag_count(self.ids, self.offsets, self.includes_last)
        return self.table.new_empty(count, self.table.shape[1])

    def as_product(self, height: int, winners: Sequence[Tensor]) -> Spmm:
        bags = BagPattern(self.ids, self.offsets, self.includes_last, self.padding, height)
        offsets, indices, order = bags.apply()
        return Spmm(
            self.weights,
            self.table,
            winners=winners[0] if winners else None,
            pooling=Pooling.SUM if winners else self.pooling,
            sparse_grad=self.sparse_grad,
            pattern=Segments(offsets, indices, None if self.padding is None else order, height),
        )

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        needs = frozenset("dense" if name == "table" else "values" for name in saved.needs)
        found = self.as_product(saved.rows, saved.results).both_gradients(grad, needs)
        return {"table": found.get("dense"), "weights": found.get("values")}

    def fold(self, samples: Samples) -> Any:
        if self.sparse_grad or self.keeps:
            return None
        if samples.only("table"):
            out = self.but(table=self.table.movedim(0, 1).flatten(1)).apply()
            return out.unflatten(1, (samples.size, self.table.shape[2])).movedim(1, 0)
        if not samples.only("ids", "weights") or self.offsets is not None:
            return None
        ids, weights = samples.of(self, "ids"), samples.of(self, "weights")
        weights = None if weights is None else weights.flatten()
        return self.but(ids=ids.flatten(0, 1), weights=weights).apply().unflatten(0, ids.shape[:2])

    def flops(self) -> int:
        return 2 * self.ids.numel() * self.table.shape[1]


@operator("embedding_bag_max", results=2)
class BagMax(Bag):
    """The maximum of each bag, and the ids' positions that it came from."""

    keeps = (1,)

    def run(self) -> tuple[Tensor, Tensor]:
        return _bag_max(self.table, self.ids, self.offsets, self.includes_last, self.padding)

    def fake(self) -> tuple[Tensor, Tensor]:
        out = super().fake()
        return out, torch.empty_like(out, dtype=torch.int32)

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Tensor:
        return self.as_product(self.table.shape[0], kept).but(dense=tangents["table"]).apply()


def _pool(call: Bag) -> Tensor:
    if call.sparse_grad and hands_over_terms(call.table, call.weights):
        bags, weights = call.as_product(call.table.shape[0], ()).pattern, call.weights
        if weights is not None and bags.order is not None:
            weights = weights.index_select(0, bags.order)
        return pool_rows(call.table, weights, bags._replace(order=None), call.pooling)
    return call.apply()[0] if call.keeps else call.apply()


_pool_uncompiled = without_dynamo(_pool)


def _bag_offsets(ids: Tensor, offsets: Tensor | None, includes_last: bool) -> Tensor | None:
    """int64 offsets on the device of `ids`."""
    if ids.dim() == 2:
        if offsets is not None:
            raise ValueError("each row of a 2-D input is a bag, so offsets must be None")
        return None
    if offsets is None:
        raise ValueError("a 1-D input needs offsets")
    check_integers("offsets", offsets)
    check_entry_count("input", ids)
    if includes_last:
        return offsets_for_kernels(offsets, ids.shape[0], ids.device)
    if offsets.device == ids.device:
        return offsets.long()
    ends = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
    return offsets_for_kernels(ends, ids.shape[0], ids.device)[:-1]


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Pools bags of table rows, like `torch.nn.functional.embedding_bag`.

    Args:
        input: ids `[K]` with `offsets [B]` (`[B + 1]` with `include_last_offset`), or `[B, n]`,
            or jagged.
        weight: the table `[height, D]`.
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        sparse: gives `weight` a sparse gradient with one row per distinct id.
        per_sample_weights: shaped like `input`, for "sum".
        padding_idx: an id that counts for nothing and gets no gradient.

    Returns:
        `[B, D]`.

    >>> table = torch.tensor([[1.0], [10.0], [100.0]])
    >>> embedding_bag(torch.tensor([0, 2, 1]), table, torch.tensor([0, 2]), mode="sum").tolist()
    [[101.0], [10.0]]
    """
    pooling = choose("mode", mode, MODES)
    weights = per_sample_weights
    if isinstance(input, Tensor) and input.is_nested:
        if offsets is not None:
            raise ValueError("input is jagged and has its own offsets, so offsets must be None")
        if weights is not None and not (weights.is_nested and weights.shape == input.shape):
            raise ValueError("per_sample_weights must be jagged and share the offsets of input")
        weights = None if weights is None else weights.values()
        (input, offsets), include_last_offset = jagged_parts("input", input), True
    check_floats("weight", weight, (2,))
    check_integers("input", input, (1, 2))
    check_device("input", input, weight.device)
    if weights is not None:
        if pooling != Pooling.SUM:
            raise NotImplementedError(f"per_sample_weights needs mode 'sum', got {mode!r}")
        weights = to_match(weights, weight)
        check_like("per_sample_weights", weights, weight, input.shape)
        weights = weights.flatten()
    offsets = _bag_offsets(input, offsets, include_last_offset)
    if padding_idx is not None:
        height = weight.shape[0]
        if not -height <= as_int("padding_idx", padding_idx) < height:
            raise IndexError(
                f"padding_idx is {padding_idx}, expected a value in [-{height}, {height})"
            )
        padding_idx = as_int("padding_idx", padding_idx) % height
    call = (BagMax if pooling == Pooling.MAX else Bag)(
        weight,
        weights,
        input,
        offsets,
        bool(include_last_offset),
        padding_idx,
        pooling,
        bool(sparse),
    )
    if sparse and torch.compiler.is_dynamo_compiling() and needs_derivative(weight):
        torch._dynamo.graph_break(msg="the size of a sparse gradient depends on the data")
        return _pool_uncompiled(call)
    return _pool(call)

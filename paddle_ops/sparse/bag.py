"""Embedding bags: a sparse product whose pattern is a batch of ids."""

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_match
from paddle_ops._core.checks import (
    as_int,
    check_device,
    check_floats,
    check_integers,
    check_like,
    choose,
)
from paddle_ops._core.operator import needs_derivative
from paddle_ops.segments.checked import checked_indices, checked_offsets, jagged_parts
from paddle_ops.segments.layout import Pooling, Segments, poolings
from paddle_ops.segments.reduce import even_offsets
from paddle_ops.sparse.products import reduce_products

MODES = poolings("sum", "mean", "max")
_uncompiled_product = torch._disable_dynamo(reduce_products)


def _bag_offsets(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    if ids.dim() == 2:
        if offsets is not None:
            raise ValueError("each row of a 2-D input is a bag, so offsets must be None")
        return even_offsets(ids.shape[0], ids.shape[1], ids.device)
    if offsets is None:
        raise ValueError("a 1-D input needs offsets")
    check_integers("offsets", offsets)
    if not offsets.is_cpu:
        check_device("offsets", offsets, ids.device)
    if not include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
    return checked_offsets(offsets, ids.shape[0], "offsets", False).to(
        ids.device, non_blocking=True
    )


def _without_padding(
    ids: Tensor, offsets: Tensor, weights: Tensor | None, padding_idx: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Moves the padding ids behind the last bag. Unlike dropping them, that needs no host sync."""
    is_kept = ids != padding_idx
    kept_before = torch.cat([offsets.new_zeros(1), is_kept.cumsum(0)])
    position = torch.arange(ids.shape[0], device=ids.device)
    target = torch.where(is_kept, kept_before[:-1], kept_before[-1:] + position - kept_before[:-1])
    order = torch.empty_like(position).scatter(0, target, position)
    moved = None if weights is None else weights.index_select(0, order)
    return ids.index_select(0, order), kept_before.index_select(0, offsets), moved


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
    height = weight.shape[0]
    if weights is not None:
        if pooling != Pooling.SUM:
            raise NotImplementedError(f"per_sample_weights needs mode 'sum', got {mode!r}")
        weights = to_match(weights, weight)
        check_like("per_sample_weights", weights, weight, input.shape)
        weights = weights.flatten()
    offsets = _bag_offsets(input, offsets, include_last_offset)
    ids = checked_indices(input.flatten(), height, "input", False, False)
    if padding_idx is not None:
        if not -height <= as_int("padding_idx", padding_idx) < height:
            raise IndexError(
                f"padding_idx is {padding_idx}, expected a value in [-{height}, {height})"
            )
        ids, offsets, weights = _without_padding(ids, offsets, weights, padding_idx % height)
    product = reduce_products
    if sparse and torch.compiler.is_dynamo_compiling() and needs_derivative(weight):
        torch._dynamo.graph_break(msg="the size of a sparse gradient depends on the data")
        product = _uncompiled_product
    return product(weights, weight, pooling, Segments(offsets, ids, None, height), sparse)

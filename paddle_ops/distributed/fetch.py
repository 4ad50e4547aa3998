"""Brings rows from the ranks that hold them, and takes their gradients back.

A rank asks once for each distinct row of its batch and pools the rows itself. So the result is that
of an unsharded table, and a row's gradients are summed before they travel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paddle_ops._core.checks import HALVES, accumulator_dtype
from paddle_ops._core.torch_private import run_last_in_backward
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.distributed.layout import Router
from paddle_ops.rows.gradients import gradient_terms
from paddle_ops.rows.receivers import RECEIVERS
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.rows.sparse_sums import as_sparse
from paddle_ops.segments.group import GroupRows
from paddle_ops.segments.layout import Segments


class Request(NamedTuple):
    """What this rank wants of one parameter."""

    places: Tensor  # int32, distinct and rising, so the rows of each rank stand together.
    counts: list[int]  # How many of them each rank holds.
    bags: Segments  # Over the rows as they will arrive.


def make_request(bags: Segments, router: Router) -> Request:
    assert bags.indices is not None
    rows, repeats, entries = GroupRows(bags.indices, bags.minor).apply()
    places, _, by_place = GroupRows(router.places(rows), bags.minor).apply()
    arrivals, indices = torch.empty_like(by_place), torch.empty_like(entries)
    arrivals[by_place] = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    indices[entries] = arrivals.repeat_interleave(repeats.diff(), output_size=len(entries))
    arrived = Segments(bags.offsets, indices, None, len(rows))
    return Request(places.int(), router.counts_by_rank(places), arrived)


class Route(NamedTuple):
    """The way that one parameter's rows take. Their gradients take it backward."""

    asked: Sequence[int]  # How many rows this rank asks of each rank.
    served: Sequence[int]  # How many each rank asks of this one.
    rows: Tensor  # Which ones, in this rank's part.


class Lookup(NamedTuple):
    exchange: Exchange
    name: str  # The same on all ranks.
    entries: int  # How many ids all ranks have looked up.
    routes: list[Route]


class _Fetch(torch.autograd.Function):
    """Halves travel as they are stored, but their gradients as float32, so that sums round once."""

    @staticmethod
    def forward(ctx: Any, lookup: Lookup, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.lookup, ctx.parts, fetched = lookup, parts, []
        for part, route in zip(parts, lookup.routes):
            rows = part.index_select(0, route.rows)
            rows = lookup.exchange.all_to_all(rows, route.served, route.asked)
            fetched.append(rows.to(accumulator_dtype(part.dtype)))
        ctx.mark_non_differentiable(*(x for x, p in zip(fetched, parts) if not p.requires_grad))
        return tuple(fetched)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (exchange, name, entries, routes), parts = ctx.lookup, ctx.parts
        trained = [i for i in range(len(parts)) if ctx.needs_input_grad[1 + i]]
        is_finite = all(_is_finite(grads[i]) for i in trained)
        notes = [is_finite] * exchange.slots
        overflows = not all(exchange.agree(f"the backward pass of {name}", notes)[0])
        results: list[Tensor | None] = [None] * len(parts)
        for i in trained:
            part, route = parts[i], routes[i]
            terms = exchange.all_to_all(grads[i], route.asked, route.served).div_(exchange.size)
            gradient = SelectedRows(route.rows, terms, len(part))
            grad = _as_gradient(_spoilt(gradient) if overflows else gradient, part.dtype, entries)
            if receiver := RECEIVERS.get(id(part)):
                receiver.receive(gradient_terms(part, grad))
            else:
                results[i] = grad
        if overflows and not any(len(parts[i]) for i in trained):
            raise FloatingPointError(
                "a sharded table's gradient is not finite, and this rank holds no row to show that"
            )
        return None, *results


def _is_finite(x: Tensor) -> bool:
    return x.numel() == 0 or bool(torch.stack(x.aminmax()).isfinite().all())


def _spoilt(gradient: SelectedRows) -> SelectedRows:
    """Adds a row of NaN. A GradScaler sees only this rank's part, and all ranks must skip alike."""
    count, rows, values = min(gradient.height, 1), gradient.rows, gradient.values
    nans = values.new_full((count, values.shape[1]), torch.nan)
    return gradient + SelectedRows(rows.new_zeros(count), nans, gradient.height)


def _as_gradient(gradient: SelectedRows, dtype: torch.dtype, entries: int) -> Tensor:
    if dtype not in HALVES:
        return gradient.to_torch()  # The optimizer merges the ranks' terms as it updates.
    merged = gradient.merge()
    return as_sparse(merged.rows[None], merged.values, merged.shape, dtype, entries)


def fetch(lookup: Lookup, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The rows that this rank asked for, from each of `parts`. Every rank must make the call."""
    fetched = _Fetch.apply(lookup, *parts)
    if node := next((x.grad_fn for x in fetched if x.grad_fn is not None), None):
        # Collectives pair up by their order. When those of DistributedDataParallel start depends
        # on which layers a rank has used, so ours come after all of them.
        run_last_in_backward(node)
    return fetched

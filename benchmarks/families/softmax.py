"""Softmax over each sequence, forward and backward, at several mixes of lengths."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, compiled, each_with_backward, with_backward
from benchmarks.sequences import Batch, mixes


def _job(setup: Setup, mix: str, batch: Batch, width: int) -> Job:
    columns = (width,) if width > 1 else ()
    x = setup.randn(batch.total, *columns, grad=True)
    grad, pooled = torch.randn_like(x), (batch.count, *columns)
    index = batch.sequence[:, None].expand_as(x) if columns else batch.sequence

    def spread(rows: Tensor) -> Tensor:
        return rows.index_select(0, batch.sequence)

    def added(rows: Tensor) -> Tensor:
        return spread(rows.new_zeros(pooled).index_add_(0, batch.sequence, rows))

    def bagged(rows: Tensor) -> Tensor:
        return spread(batch.bag(rows.view(-1, width), "sum").view(pooled))

    def scattered(totals: Callable[[Tensor], Tensor] = added) -> Tensor:
        peaks = x.new_full(pooled, -torch.inf).scatter_reduce_(0, index, x.detach(), "amax")
        powers = (x - spread(peaks)).exp_()
        return powers / totals(powers)

    def segmented() -> Tensor:
        def reduce(rows: Tensor, kind: str) -> Tensor:
            return spread(torch.segment_reduce(rows, kind, offsets=batch.offsets, unsafe=True))

        powers = (x - reduce(x.detach(), "max")).exp_()
        return powers / reduce(powers, "sum")

    @torch.no_grad()
    def by_hand(totals: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        out = scattered(totals)
        product = grad * out
        return out, product.addcmul_(out, totals(product), value=-1)

    peers = {"scatter": scattered, "segment_reduce": segmented}
    if batch.can_pad:
        peers["padded"] = lambda: batch.unpad(batch.pad(x, -torch.inf).softmax(1))
    by_hands = {"by hand": partial(by_hand, added), "by hand (bag)": partial(by_hand, bagged)}
    by_hands["compiled by hand"] = compiled(by_hands["by hand (bag)"])
    return Job(
        "softmax fwd+bwd",
        f"{mix} n={width}",
        with_backward(lambda: paddle_ops.sequence_softmax(x, batch.offsets), [x], grad),
        each_with_backward(peers, [x], grad) | by_hands,
        traffic=5 * x.nbytes,
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for width, total in ((1, setup.size(1 << 18, 1 << 23)), (128, setup.size(1 << 15, 1 << 19))):
        for mix, batch in mixes(total, setup.device):
            yield _job(setup, mix, batch, width)

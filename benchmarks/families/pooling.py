"""Sum and max pooling, forward and backward, at several mixes of lengths."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, each_with_backward, with_backward
from benchmarks.sequences import Batch, mixes

WIDTH = 128


def _job(setup: Setup, mix: str, batch: Batch, kind: str) -> Job:
    x, grad = setup.randn(batch.total, WIDTH, grad=True), setup.randn(batch.count, WIDTH)
    index = batch.sequence[:, None].expand_as(x)

    def bag(rows: Tensor) -> Tensor:
        return F.embedding_bag(batch.row, rows, batch.offsets, mode=kind, include_last_offset=True)

    forwards = {
        "segment_reduce": partial(
            torch.segment_reduce, x, kind, offsets=batch.offsets, unsafe=True
        ),
        "bag": partial(bag, x),
    }
    if kind == "sum":
        forwards["index_add"] = lambda: torch.zeros_like(grad).index_add_(0, batch.sequence, x)
    else:
        forwards["scatter"] = lambda: torch.full_like(grad, -torch.inf).scatter_reduce_(
            0, index, x, "amax"
        )
    if batch.can_pad:
        forwards["padded"] = lambda: (
            batch.pad(x, 0).sum(1) if kind == "sum" else batch.pad(x, -torch.inf).max(1).values
        )
    peers = each_with_backward(forwards, [x], grad)
    if kind == "sum":
        peers["by hand"] = lambda: (bag(x.detach()), grad.index_select(0, batch.sequence))
    return Job(
        f"{kind} pooling fwd+bwd",
        mix,
        with_backward(lambda: paddle_ops.sequence_pool(x, batch.offsets, reduce=kind), [x], grad),
        peers,
        traffic=2 * (x.nbytes + grad.nbytes),
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for kind in ("sum", "max"):
        for mix, batch in mixes(setup.size(1 << 15, 1 << 19), setup.device):
            yield _job(setup, mix, batch, kind)

"""Context projection with trainable padding."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, compiled, dtype_name, each_with_backward, with_backward
from benchmarks.sequences import sentences

WIDTH, LENGTH = 128, 5


def _jobs(setup: Setup, dtype: torch.dtype) -> Iterator[Job]:
    batch = sentences(setup.size(1 << 14, 1 << 19), setup.device)
    index = batch.window_index(LENGTH)
    x = setup.randn(batch.total, WIDTH, dtype=dtype, grad=True)
    padding = setup.randn(LENGTH - 1, WIDTH, dtype=dtype, grad=True)
    grad = setup.randn(batch.total, WIDTH * LENGTH, dtype=dtype)

    def gather() -> Tensor:
        return F.embedding(index, torch.cat([x, padding])).flatten(1)

    def ours() -> Tensor:
        return paddle_ops.context_projection(
            x, batch.offsets, context_length=LENGTH, padding_weight=padding
        )

    peers = {"gather": gather, "compiled": compiled(gather)}
    traffic = x.nbytes + grad.nbytes
    yield Job("context fwd", dtype_name(dtype), ours, peers, traffic=traffic)
    yield Job(
        "context fwd+bwd",
        dtype_name(dtype),
        with_backward(ours, [x, padding], grad),
        each_with_backward(peers, [x, padding], grad),
        traffic=2 * traffic,
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for dtype in (torch.float32, torch.bfloat16):
        yield from _jobs(setup, dtype)

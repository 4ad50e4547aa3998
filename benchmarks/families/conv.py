"""Sequence convolution, forward and backward."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, compiled, dtype_name, each_with_backward, with_backward
from benchmarks.sequences import channels_last, sentences

WIDTH, LENGTH = 256, 5
HALF = LENGTH // 2


def jobs(setup: Setup) -> Iterator[Job]:
    dtype = torch.bfloat16 if setup.device == "cuda" else torch.float32
    batch = sentences(setup.size(1 << 13, 1 << 18), setup.device)
    index, over_gaps = batch.window_index(LENGTH).clamp(max=batch.total), batch.over_gaps(HALF)
    x = setup.randn(batch.total, WIDTH, dtype=dtype, grad=True)
    weight = setup.randn(LENGTH * WIDTH, WIDTH, dtype=dtype, grad=True)
    grad = torch.randn_like(x)
    kernel = weight.detach().view(LENGTH, WIDTH, WIDTH).permute(2, 1, 0).contiguous()
    filters = channels_last(kernel.requires_grad_())
    padded, padded_grad = (batch.pad(t.detach(), 0).mT.contiguous() for t in (x, grad))
    padded.requires_grad_()
    columns = setup.randn(batch.total, LENGTH * WIDTH, dtype=dtype, grad=True)

    def gather() -> Tensor:
        return F.embedding(index, F.pad(x, (0, 0, 0, 1))).flatten(1) @ weight

    def gapped() -> Tensor:
        return over_gaps(x, lambda image: F.conv2d(image, filters, padding=(0, HALF)))

    def as_weight(kernel: Tensor) -> Tensor:
        return kernel.flatten(2).permute(2, 1, 0).flatten(0, 1)

    gathers = {"gather+mm": gather, "compiled": compiled(gather)}
    peers = {
        "gapped conv": with_backward(gapped, [x, filters], grad),
        **each_with_backward(gathers, [x, weight], grad),
        "padded conv1d": with_backward(
            lambda: F.conv1d(padded, kernel, padding=HALF), [padded, kernel], padded_grad
        ),
    }
    yield Job(
        "sequence_conv fwd+bwd",
        dtype_name(dtype),
        with_backward(
            lambda: paddle_ops.sequence_conv(x, batch.offsets, weight), [x, weight], grad
        ),
        peers,
        {"bare mm": with_backward(lambda: columns @ weight, [columns, weight], grad)},
        readers={
            "gapped conv": lambda r: (*r[:2], as_weight(r[2])),
            "padded conv1d": lambda r: (*(batch.unpad(t.mT) for t in r[:2]), as_weight(r[2])),
            "bare mm": None,
        },
    )

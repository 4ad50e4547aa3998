"""Depthwise look-ahead convolution, forward and backward, at several mixes of lengths."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, compiled, each_with_backward, with_backward
from benchmarks.sequences import Batch, channels_last, mixes

WIDTH, LENGTH = 256, 5


def _job(setup: Setup, mix: str, batch: Batch) -> Job:
    x, weight = (setup.randn(rows, WIDTH, grad=True) for rows in (batch.total, LENGTH))
    grad, filters = torch.randn_like(x), channels_last(weight.T[:, None])
    over_gaps = batch.over_gaps(LENGTH - 1)
    remaining = batch.lengths[batch.sequence] - batch.position
    masks = [(remaining > shift)[:, None].float() for shift in range(LENGTH)]

    def gapped() -> Tensor:
        return over_gaps(x, lambda image: F.conv2d(image, filters, groups=WIDTH))

    def padded() -> Tensor:
        image = F.pad(batch.pad(x, 0), (0, 0, 0, LENGTH - 1))[:, None].permute(0, 3, 1, 2)
        return batch.unpad(F.conv2d(image, filters, groups=WIDTH).permute(0, 2, 3, 1).squeeze(1))

    def shifted() -> Tensor:
        out, ahead = x * weight[0], F.pad(x, (0, 0, 0, LENGTH - 1))
        for shift in range(1, LENGTH):
            out.addcmul_(ahead[shift : shift + batch.total] * masks[shift], weight[shift])
        return out

    convolutions = {"gapped conv": gapped} | ({"padded conv": padded} if batch.can_pad else {})
    return Job(
        "row_conv fwd+bwd",
        mix,
        with_backward(lambda: paddle_ops.row_conv(x, batch.offsets, weight), [x, weight], grad),
        each_with_backward(convolutions, [x, filters], grad)
        | each_with_backward(
            {"shifted": shifted, "compiled": compiled(shifted)}, [x, weight], grad
        ),
        traffic=5 * x.nbytes,
        readers=dict.fromkeys(convolutions, lambda r: (*r[:2], r[2].flatten(1).T)),
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for mix, batch in mixes(setup.size(1 << 14, 1 << 18), setup.device):
        yield _job(setup, mix, batch)

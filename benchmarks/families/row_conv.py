"""Depthwise convolutions, forward and backward.

One looks ahead, at several mixes of lengths. The other is causal and ends in SiLU, as in Mamba.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks.job import (
    Job,
    Setup,
    compiled,
    dtype_name,
    each_with_backward,
    installed,
    with_backward,
)
from benchmarks.sequences import Batch, channels_last, mixes, sentences

WIDTH, LENGTH = 256, 5
CAUSAL_WIDTH, CAUSAL_LENGTH = 1024, 4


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


def _causal_job(setup: Setup, batch: Batch, dtype: torch.dtype) -> Job:
    back = CAUSAL_LENGTH - 1
    x, weight, bias = (
        setup.randn(*rows, CAUSAL_WIDTH, dtype=dtype, grad=True)
        for rows in ([batch.total], [CAUSAL_LENGTH], [])
    )
    grad, filters = torch.randn_like(x), channels_last(weight.T[:, None])
    over_gaps = batch.over_gaps(back)
    masks = [(batch.position >= back - tap)[:, None].to(dtype) for tap in range(CAUSAL_LENGTH)]

    def ours() -> Tensor:
        options = {"context_start": -back, "activation": "silu"}
        return paddle_ops.row_conv(x, batch.offsets, weight, bias, **options)

    def convolve(image: Tensor) -> Tensor:
        return F.conv2d(image, filters, bias, padding=(0, back), groups=CAUSAL_WIDTH)

    def shifted() -> Tensor:
        behind = F.pad(x, (0, 0, back, 0))
        taps = (behind[t : t + batch.total] * masks[t] * weight[t] for t in range(CAUSAL_LENGTH))
        return F.silu(sum(taps, bias))

    peers = {
        "gapped conv": with_backward(
            lambda: F.silu(over_gaps(x, convolve)), [x, bias, filters], grad
        ),
        "compiled": with_backward(compiled(shifted), [x, bias, weight], grad),
    }
    if setup.device == "cuda" and installed("fla"):
        taps = weight.detach().T.contiguous().requires_grad_()

        def fla() -> Tensor:
            from fla.modules.causal_conv1d import causal_conv1d

            y, _ = causal_conv1d(x[None], taps, bias, activation="silu", cu_seqlens=batch.offsets)
            return y.squeeze(0)

        peers["fla-core"] = with_backward(fla, [x, bias, taps], grad)
    return Job(
        "causal silu fwd+bwd",
        dtype_name(dtype),
        with_backward(ours, [x, bias, weight], grad),
        peers,
        traffic=5 * x.nbytes,
        readers=dict.fromkeys(["gapped conv", "fla-core"], lambda r: (*r[:3], r[3].flatten(1).T)),
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for mix, batch in mixes(setup.size(1 << 14, 1 << 18), setup.device):
        yield _job(setup, mix, batch)
    batch = sentences(setup.size(1 << 13, 1 << 17), setup.device)
    for dtype in (torch.float32, torch.bfloat16):
        if setup.wants(f"causal silu fwd+bwd {dtype_name(dtype)}"):
            yield _causal_job(setup, batch, dtype)

"""`sequence_conv` and `packed_conv1d`, forward and backward."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, compiled, dtype_name, each_with_backward, with_backward
from benchmarks.sequences import Batch, channels_last, sentences

WIDTH, LENGTH = 256, 5
HALF = LENGTH // 2
# The window's length, and the other arguments of `conv1d`.
SHAPES = {
    "plain": (5, {"stride": 1, "padding": 2, "dilation": 1}),
    "dilated": (3, {"stride": 1, "padding": 3, "dilation": 3}),
    "strided": (3, {"stride": 2, "padding": 1, "dilation": 1}),
}


def _sequence_conv(setup: Setup) -> Job:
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
    return Job(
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


def _packed_conv1d(setup: Setup, batch: Batch, shape: str, dtype: torch.dtype) -> Job:
    length, options = SHAPES[shape]
    stride, padding, dilation = options.values()
    x, weight, bias = (
        setup.randn(*size, dtype=dtype, grad=True)
        for size in ((batch.total, WIDTH), (WIDTH, WIDTH, length), (WIDTH,))
    )
    filters, over_gaps = channels_last(weight), batch.over_gaps(padding, stride)
    matrix = weight.detach().permute(2, 1, 0).flatten(0, 1).requires_grad_()
    shift = torch.arange(length, device=setup.device) * dilation - padding
    at = batch.position[:, None] + shift
    inside = (at >= 0) & (at < batch.lengths[batch.sequence, None])
    index = (batch.row[:, None] + shift).where(inside, batch.total)[batch.position % stride == 0]
    grad = setup.randn(len(index), WIDTH, dtype=dtype)

    def ours() -> Tensor:
        return paddle_ops.packed_conv1d(x, batch.offsets, weight, bias, **options)[0]

    def convolve(image: Tensor) -> Tensor:
        return F.conv2d(image, filters, bias, (1, stride), (0, padding), (1, dilation))

    def gather() -> Tensor:
        return torch.addmm(bias, F.embedding(index, F.pad(x, (0, 0, 0, 1))).flatten(1), matrix)

    return Job(
        "packed_conv1d fwd+bwd",
        f"{shape} {dtype_name(dtype)}",
        with_backward(ours, [x, bias, weight], grad),
        {
            "gapped conv": with_backward(lambda: over_gaps(x, convolve), [x, bias, filters], grad),
            "gather+mm": with_backward(gather, [x, bias, matrix], grad),
        },
        readers={
            "gapped conv": lambda r: (*r[:3], r[3].flatten(2)),
            "gather+mm": lambda r: (*r[:3], r[3].view(length, WIDTH, WIDTH).permute(2, 1, 0)),
        },
    )


def jobs(setup: Setup) -> Iterator[Job]:
    yield _sequence_conv(setup)
    batch = sentences(setup.size(1 << 13, 1 << 17), setup.device)
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES:
            yield _packed_conv1d(setup, batch, shape, dtype)

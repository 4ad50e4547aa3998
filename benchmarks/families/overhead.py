"""Tiny eager calls that need no gradient, beside the raw operator and beside the bare kernel.

The kernel's route allocates the result, as the other two do.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Route, Setup
from paddle_ops.segments.layout import Pooling, Segments

ROWS, WIDTH, LENGTH = 8, 16, 3


def _operator(name: str, *args: Any) -> Route:
    operator = getattr(torch.ops.paddle_ops, name).default
    return lambda: operator(*args)


def _kernels(like: Tensor) -> Callable[..., Route]:
    def kernel(name: str, shape: tuple[int, ...], *args: Any) -> Route:
        write = getattr(torch.ops.paddle_ops, name).default

        def route() -> Tensor:
            out = like.new_empty(shape)
            write(out, *args)
            return out

        return route

    return kernel


def _job(name: str, ours: Route, operator: Route, kernel: Route) -> Job:
    return Job("tiny call", name, ours, baselines={"operator": operator, "kernel": kernel})


def jobs(setup: Setup) -> Iterator[Job]:
    x, weight = setup.randn(ROWS, WIDTH), setup.randn(LENGTH, WIDTH)
    offsets = torch.tensor([0, 3, ROWS], device=setup.device)
    matrix = paddle_ops.SparseMatrix.from_dense(setup.randn(ROWS, ROWS).triu())
    kernel, segments, pattern = _kernels(x), Segments(offsets), matrix.pattern
    window, unmasked = (offsets, -1, LENGTH), (None, True)
    entries, summed = (x, *pattern[:3]), (*unmasked, Pooling.SUM, 0.0, None)
    yield _job(
        "context_projection",
        lambda: paddle_ops.context_projection(x, offsets, context_length=LENGTH),
        _operator("context_projection", x, None, *window),
        kernel("context_projection_out", (ROWS, LENGTH * WIDTH), x, None, *window, 0, False),
    )
    yield _job(
        "row_conv",
        lambda: paddle_ops.row_conv(x, offsets, weight),
        _operator("row_conv", x, weight, None, offsets, 0, LENGTH),
        kernel("row_conv_out", (ROWS, WIDTH), x, weight, None, offsets, 0),
    )
    yield _job(
        "sequence_softmax",
        lambda: paddle_ops.sequence_softmax(x, offsets),
        _operator("segment_softmax", x, *segments),
        kernel("segment_softmax_out", (ROWS, WIDTH), x, None, offsets, None),
    )
    yield _job(
        "sequence_pool",
        lambda: paddle_ops.sequence_pool(x, offsets),
        _operator("segment_reduce", x, None, Pooling.SUM, 0.0, *segments),
        kernel("segment_sum_out", (len(offsets) - 1, WIDTH), x, *segments[:3], None, 1, *summed),
    )
    yield _job(
        "matmul",
        lambda: paddle_ops.matmul(matrix, x),
        _operator("spmm", matrix.values, x, *unmasked, Pooling.SUM, False, *pattern),
        kernel("segment_sum_out", (ROWS, WIDTH), *entries, matrix.values, 1, *summed),
    )
    yield _job(
        "sampled_matmul",
        lambda: paddle_ops.sampled_matmul(x, x, matrix, trans_b=True),
        _operator("sddmm", x, x, *unmasked, *pattern),
        kernel("segment_dot_out", (matrix.nnz,), None, x, *entries, None, 1, *unmasked, None),
    )

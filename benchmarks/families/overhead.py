"""Tiny eager calls, which cost what the host spends, beside a built-in product of their size."""

from collections.abc import Iterator
from functools import partial

import torch

import paddle_ops as ops
from benchmarks.job import Job, Setup, with_backward

ROWS, WIDTH, LENGTH = 16, 16, 3


def jobs(setup: Setup) -> Iterator[Job]:
    dense, weight = setup.randn(ROWS, ROWS).triu(12), setup.randn(LENGTH, WIDTH)
    offsets = torch.tensor([0, 6, ROWS], device=setup.device)
    ids = torch.randint(ROWS, (4, 4), device=setup.device)
    matrix = ops.SparseMatrix.from_dense(dense)
    edges = matrix.with_values(None)
    calls = {
        "matmul": lambda x: matrix @ x,
        "matmul without values": lambda x: edges @ x,
        "embedding_bag": lambda x: ops.embedding_bag(ids, x),
        "context_projection": lambda x: ops.context_projection(x, offsets, context_length=LENGTH),
        "add_position_encoding": lambda x: ops.add_position_encoding(x, offsets),
        "row_conv": lambda x: ops.row_conv(x, offsets, weight),
        "sequence_pool": lambda x: ops.sequence_pool(x, offsets, reduce="mean"),
        "sequence_softmax": lambda x: ops.sequence_softmax(x, offsets),
    }
    plain, learnt = setup.randn(ROWS, WIDTH), setup.randn(ROWS, WIDTH, grad=True)
    unlike = {"torch.mm": None}
    for name, call in calls.items():
        yield Job(
            "tiny call",
            name,
            partial(call, plain),
            {"torch.mm": lambda: dense @ plain},
            readers=unlike,
        )
        ours, builtin = (
            with_backward(partial(f, learnt), [learnt], torch.ones_like(f(plain)))
            for f in (call, dense.__matmul__)
        )
        yield Job("tiny call fwd+bwd", name, ours, {"torch.mm": builtin}, readers=unlike)

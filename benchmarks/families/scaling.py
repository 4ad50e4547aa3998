"""Time and memory at ten times the entries.

With the same nodes, the dense operand stays in the same cache. With ten times as many, it leaves.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.job import Job, Route, Setup, with_backward
from paddle_ops import SparseMatrix, matmul, sampled_matmul

WIDTH, DEGREE = 32, 16


def _routes(setup: Setup, nodes: int, entries: int) -> dict[str, Route]:
    rows, cols = torch.randint(nodes, (2, entries), device=setup.device)
    edge_values, b = setup.randn(len(rows)), setup.randn(nodes, WIDTH, grad=True)
    build = partial(SparseMatrix.coo, rows, cols, edge_values, (nodes, nodes))
    matrix = SparseMatrix.from_torch(build().to_torch())
    values = matrix.values.clone().requires_grad_()
    grad, plain = torch.randn_like(b), b.detach()
    return {
        "construction": build,
        "spmm": lambda: matmul(matrix, plain),
        "sddmm": lambda: sampled_matmul(grad, plain, matrix, trans_b=True),
        "train": with_backward(lambda: matmul(matrix.with_values(values), b), [b, values], grad),
    }


def jobs(setup: Setup) -> Iterator[Job]:
    nodes = setup.size(1 << 15, 1 << 18)
    small = _routes(setup, nodes, DEGREE * nodes)
    for case, scale in (("same nodes", 1), ("tenfold nodes", 10)):
        for name, route in _routes(setup, scale * nodes, 10 * DEGREE * nodes).items():
            yield Job(
                "tenfold entries",
                f"{name}, {case}",
                route,
                baselines={"a tenth": small[name]},
                readers={"a tenth": None},
                measures_memory=True,
            )

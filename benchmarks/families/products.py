"""Sparse x dense (spmm), sampled products (sddmm), and spmm with both gradients (train)."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import paddle_ops
from benchmarks import matrices, stock_products
from benchmarks.job import Job, Setup, with_backward

GROUPS = ("spmm", "sddmm", "train")


def product_jobs(setup: Setup, name: str, csr: Tensor, width: int, tag: str = "") -> Iterator[Job]:
    """The three jobs on one matrix. `tag` ends the names of their groups."""
    case = f"{name} n={width}"
    if not setup.wants(*(f"{group}{tag} {case}" for group in GROUPS)):
        return
    matrix, values = paddle_ops.SparseMatrix.from_torch(csr), csr.values().clone().requires_grad_()
    grad, b = (setup.randn(rows, width, dtype=csr.dtype) for rows in csr.shape)
    learnt = b.detach().requires_grad_()
    traffic = (4 + values.itemsize) * matrix.nnz + b.nbytes + grad.nbytes
    yield Job(
        f"spmm{tag}",
        case,
        lambda: paddle_ops.matmul(matrix, b),
        {k: partial(f, b) for k, f in stock_products.products(csr, width).items()},
        traffic=traffic,
    )
    yield Job(
        f"sddmm{tag}",
        case,
        lambda: paddle_ops.sampled_matmul(grad, b, matrix, trans_b=True),
        {k: partial(f, grad, b) for k, f in stock_products.samplers(csr, width).items()},
        traffic=traffic,
    )
    yield Job(
        f"train{tag}",
        case,
        with_backward(
            lambda: paddle_ops.matmul(matrix.with_values(values), learnt), [learnt, values], grad
        ),
        {k: partial(f, b, grad) for k, f in stock_products.steps(csr, width).items()},
        traffic=3 * traffic,
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for name, pattern in (*matrices.generated(setup), *matrices.real(setup)):
        csr = matrices.random_csr(setup, pattern)
        for width in (32, 128):
            yield from product_jobs(setup, name, csr, width)
    # The sizes of Cora and PubMed, at which a GPU mostly waits for launches.
    for nodes, edges in ((2_700, 10_000), (20_000, 90_000)):
        csr = matrices.random_csr(setup, matrices.uniform(setup, nodes, edges))
        for width in (32, 128):
            yield from product_jobs(setup, f"{edges // 1000}k edges", csr, width, " (small)")

"""A pattern that is used once, as in sampled subgraphs: every route pays for what it builds.

paddle_ops also validates the indices. The peers don't.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import matrices
from benchmarks.job import Job, Route, Setup
from benchmarks.stock_products import autograd_step, bag, entry_rows, gathered_dots, parts, sampled
from paddle_ops import SparseMatrix, matmul

WIDTH = 64
Multiply = Callable[[Tensor, Tensor], Tensor]  # Takes the values and the dense operand.


def _jobs(
    case: str,
    operands: tuple[Tensor, Tensor, Tensor],
    ours: Multiply,
    differentiable: dict[str, Multiply],
    forward_only: dict[str, Multiply],
    steps: dict[str, Route],
) -> Iterator[Job]:
    values, b, grad = operands
    forwards = {k: partial(f, values, b) for k, f in (differentiable | forward_only).items()}
    yield Job("one use fwd", case, partial(ours, values, b), forwards)
    learnt = values.detach().requires_grad_()
    trained = {k: partial(autograd_step, f, learnt, b, grad) for k, f in differentiable.items()}
    yield Job("one use train", case, partial(autograd_step, ours, learnt, b, grad), trained | steps)


def _from_csr(name: str, csr: Tensor, b: Tensor, grad: Tensor) -> Iterator[Job]:
    indptr, indices, values = parts(csr)

    def build(values: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(indptr, indices, values, csr.shape)

    def through(multiply: Multiply) -> Route:
        return lambda: autograd_step(multiply, build(values).requires_grad_(), b, grad)

    def by_hand() -> tuple[Tensor, ...]:
        matrix = build(values)
        return bag(indptr, indices, values, b), matrix.t() @ grad, sampled(matrix, grad, b)

    products = {"torch.sparse": torch.sparse.mm}
    if csr.is_cpu:
        products["reduce"] = partial(torch.sparse.mm, reduce="sum")
    return _jobs(
        f"{name} CSR",
        (values, b, grad),
        lambda values, b: matmul(SparseMatrix.csr(indptr, indices, values, csr.shape), b),
        {"bag": partial(bag, indptr, indices)},
        {k: lambda values, b, f=f: f(build(values), b) for k, f in products.items()},
        {k: through(f) for k, f in products.items()} | {"by hand": by_hand},
    )


def _from_edges(name: str, csr: Tensor, b: Tensor, grad: Tensor) -> Iterator[Job]:
    values = csr.values()
    shuffle = torch.randperm(len(values), device=csr.device)
    edges = torch.stack([entry_rows(csr), csr.col_indices()]).long()[:, shuffle]
    rows, cols = edges

    def coo(values: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(edges, values, csr.shape)

    def scatter(values: Tensor, b: Tensor) -> Tensor:
        return torch.zeros_like(grad).index_add_(0, rows, b.index_select(0, cols) * values[:, None])

    def sorted_bag(values: Tensor, b: Tensor) -> Tensor:
        ordered, order = rows.int().sort()
        indptr = torch._convert_indices_from_coo_to_csr(ordered, csr.shape[0])
        return bag(indptr, cols.index_select(0, order), values.index_select(0, order), b)

    # Autograd would form the dense gradient of a COO matrix.
    def by_hand() -> tuple[Tensor, ...]:
        matrix = coo(values)
        return matrix @ b, matrix.t() @ grad, gathered_dots(rows, cols, grad, b)

    return _jobs(
        f"{name} edge list",
        (values, b, grad),
        lambda values, b: matmul(SparseMatrix.coo(rows, cols, values, csr.shape), b),
        {"sort+bag": sorted_bag, "gather+index_add": scatter},
        {"torch.sparse": lambda values, b: coo(values) @ b},
        {"by hand": by_hand},
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for name, pattern in matrices.a_few(setup):
        csr = matrices.random_csr(setup, pattern)
        grad, b = (setup.randn(rows, WIDTH) for rows in csr.shape)
        yield from _from_csr(name, csr, b, grad)
        yield from _from_edges(name, csr, b, grad)

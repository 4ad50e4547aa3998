"""`SparseLinear`, beside a dense layer and the stock sparse routes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks import matrices, stock_products
from benchmarks.job import Job, Setup, with_backward


def _jobs(setup: Setup, case: str, csr: Tensor, batch: int) -> Iterator[Job]:
    layer = paddle_ops.nn.SparseLinear(csr)
    frozen = paddle_ops.nn.SparseLinear(csr).requires_grad_(False)
    grad, x = (setup.randn(batch, features) for features in csr.shape)
    weight, bias = csr.to_dense(), frozen.bias.normal_()
    layer.load_state_dict(frozen.state_dict())

    # The sparse peers leave their results transposed, which spares them a copy.
    def forward(product: stock_products.Product) -> Tensor:
        return product(x.T.contiguous()).T.add_(bias)

    def train(step: stock_products.Step) -> tuple[Tensor, ...]:
        out, by_x, by_values = step(x.T.contiguous(), grad.T.contiguous())
        return out.detach().T.add_(bias), by_x.T, by_values, grad.sum(0)

    yield Job(
        "SparseLinear fwd",
        case,
        lambda: frozen(x),
        {
            "dense": lambda: F.linear(x, weight, bias),
            "sparse linear": lambda: F.linear(x, csr, bias),
            **{k: partial(forward, f) for k, f in stock_products.products(csr, batch).items()},
        },
    )
    dense = [t.detach().requires_grad_() for t in (x, weight, bias)]
    entries = stock_products.entry_rows(csr), csr.col_indices()
    yield Job(
        "SparseLinear fwd+bwd",
        case,
        with_backward(lambda: layer(dense[0]), [dense[0], layer.values, layer.bias], grad),
        {
            "dense": with_backward(lambda: F.linear(*dense), dense, grad),
            **{k: partial(train, f) for k, f in stock_products.steps(csr, batch).items()},
        },
        readers={"dense": lambda r: (*r[:2], r[2][entries], r[3])},
    )


def _jobs_at(setup: Setup, *shares_of_zeros: float) -> Iterator[Job]:
    for zeros in shares_of_zeros:
        csr = matrices.random_csr(setup, matrices.pruned(setup, zeros))
        for batch in (1, 32, 512):
            yield from _jobs(setup, f"{zeros:.0%} zeros batch={batch}", csr, batch)


def jobs(setup: Setup) -> Iterator[Job]:
    # These only show where the dense layer stops winning.
    for job in _jobs_at(setup, 0.3, 0.5, 0.7):
        yield replace(job, peers={}, baselines={"dense": job.peers["dense"]})
    yield from _jobs_at(setup, 0.8, 0.9, 0.98)

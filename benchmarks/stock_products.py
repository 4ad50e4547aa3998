"""The ways in which stock PyTorch multiplies with a CSR tensor."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]
Sampler = Callable[[Tensor, Tensor], Tensor]
# From `b` and the result's gradient to the result and the gradients of `b` and the values.
Step = Callable[[Tensor, Tensor], tuple[Tensor, ...]]

NARROW = 16  # Up to this width, gathering a row for every entry can compete.


def bag(indptr: Tensor, indices: Tensor, values: Tensor, b: Tensor) -> Tensor:
    return F.embedding_bag(
        indices, b, indptr, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def parts(csr: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return csr.crow_indices(), csr.col_indices(), csr.values()


def entry_rows(csr: Tensor) -> Tensor:
    return torch.repeat_interleave(csr.crow_indices().diff())


def gathered_dots(rows: Tensor, cols: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.shape[1] == 1:  # Vectors have a faster gather, and need no sum.
        return a.view(-1).index_select(0, rows).mul_(b.view(-1).index_select(0, cols))
    return a.index_select(0, rows).mul_(b.index_select(0, cols)).sum(1)


def sampled(csr: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.sparse.sampled_addmm(csr, a, b.T, beta=0)


def products(csr: Tensor, width: int) -> dict[str, Product]:
    """Routes to `csr @ b`."""
    routes: dict[str, Product] = {"torch.sparse": csr.matmul, "bag": partial(bag, *parts(csr))}
    if csr.is_cpu:
        routes["reduce"] = lambda b: torch.sparse.mm(csr, b, "sum")
    if width == 1:
        routes["mv"] = lambda b: torch.mv(csr, b.view(-1))[:, None]
    if csr.dtype != torch.float32:
        wide = partial(bag, *parts(csr.float()))
        routes["float32 bag"] = lambda b: wide(b.float()).to(b.dtype)
    return routes


def samplers(csr: Tensor, width: int) -> dict[str, Sampler]:
    """Routes to `a @ b.T` at the entries of `csr`."""
    routes: dict[str, Sampler] = {"torch.sparse": partial(sampled, csr)}
    if width <= NARROW or csr.dtype != torch.float32:
        routes["gather"] = partial(gathered_dots, entry_rows(csr), csr.col_indices())
    if csr.dtype != torch.float32:
        wide = csr.float()
        routes["float32"] = lambda a, b: sampled(wide, a.float(), b.float()).values().to(a.dtype)
    return routes


def autograd_step(
    multiply: Callable[[Tensor, Tensor], Tensor], weights: Tensor, b: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    b = b.detach().requires_grad_()
    out = multiply(weights, b)
    return out, *torch.autograd.grad(out, [b, weights], grad)


def _step_by_hand(
    forward: Product, backward: Product, sample: Sampler, b: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    return forward(b), backward(grad), sample(grad, b)


def steps(csr: Tensor, width: int) -> dict[str, Step]:
    """Routes to a product and both gradients. Those by hand get the transpose for free."""
    indptr, indices, values = parts(csr)
    learnt, weights = csr.clone().requires_grad_(), values.clone().requires_grad_()
    routes: dict[str, Step] = {
        "bag": partial(autograd_step, partial(bag, indptr, indices), weights),
        "torch.sparse": partial(autograd_step, torch.sparse.mm, learnt),
    }
    if csr.is_cpu:
        routes["reduce"] = partial(autograd_step, partial(torch.sparse.mm, reduce="sum"), learnt)
    forwards, backwards = products(csr, width), products(csr.t().to_sparse_csr(), width)
    forwards.pop("reduce", None)
    for way, sample in samplers(csr, width).items():
        for name, forward in forwards.items():
            label = f"by hand ({name})" if way == "torch.sparse" else f"by hand ({name}, {way})"
            routes[label] = partial(_step_by_hand, forward, backwards[name], sample)
    return routes

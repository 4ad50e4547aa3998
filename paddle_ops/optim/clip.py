"""Gradient clipping. Repeated rows are merged first, since their sum is the gradient."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from paddle_ops._core.checks import HALVES, accumulator_dtype
from paddle_ops.rows.receivers import RECEIVERS, updated_in_backward
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.rows.shards import (
    local_gradient,
    norms_over_ranks,
    replicated_like,
    splitting_groups,
    with_final_gradients,
)
from paddle_ops.rows.sparse_sums import as_sparse


def _merged(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. Halves stay in float32 until clipped, as their sums may overflow."""
    dtype = accumulator_dtype(grad.dtype)
    if grad.sparse_dim() == 1:
        merged = SelectedRows.from_torch(grad).to(dtype).merge()
        return merged.rows[None], merged.values
    grad = grad.to(dtype, copy=True).coalesce()
    return grad.indices(), grad.values()


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if isinstance(parameters, Iterator) and not listed:
        # The levels are this function, its caller, no_grad's wrapper and the user's code.
        warnings.warn("`parameters` is an empty generator, so nothing is clipped", stacklevel=4)
    for param in listed:
        if updated_in_backward(param):
            RECEIVERS[id(param)].refuse("clipping needs its gradient; pass the other parameters")
    return listed


@contextmanager
def _plain_gradients(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """A dense tensor to clip in place for each gradient: its merged values, or this rank's part."""
    grads, sparse = [], []
    for param in params:
        grad = local_gradient(param)
        if grad.is_sparse:
            indices, values = _merged(grad)
            sparse.append((param, indices, values, grad.dtype, grad._nnz()))
            grad = values
        grads.append(grad)
    yield grads
    for param, indices, values, dtype, count in sparse:
        param.grad = as_sparse(indices, values, param.shape, dtype, count)


def _holding(grad: Tensor) -> Tensor:
    """A stand-in parameter, from which torch's functions take the gradient."""
    param = grad.detach()
    param.grad = grad
    return param


def _norm(grad: Tensor, norm_type: float) -> Tensor:
    dtype = accumulator_dtype(grad.dtype)
    return torch.linalg.vector_norm(
        grad if grad.numel() else grad.new_zeros(1), norm_type, dtype=dtype
    )


def _terms_of_norm(params: list[Tensor], grads: list[Tensor], norm_type: float) -> list[Tensor]:
    """Tensors with the same total norm as the whole gradients, and the same on every rank."""
    terms, split = [], defaultdict(list)
    for param, grad in zip(params, grads):
        if groups := splitting_groups(param):
            split[groups].append(_norm(grad, norm_type))
        elif grad.numel() > 0:
            terms.append(_norm(grad, norm_type) if grad.dtype in HALVES else grad)
    for groups, norms in split.items():
        terms += norms_over_ranks(torch.stack(norms), groups, norm_type).unbind()
    return terms


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for dense and sparse gradients together.

    Sparse gradients are replaced by merged ones. Half-precision ones are measured in float32.
    Parameters that are split over ranks count whole, so every rank must make the call.

    Returns:
        The norm of all gradients before clipping, `[]`.

    >>> table = torch.nn.Embedding(5, 2, sparse=True)
    >>> table(torch.tensor([0, 0, 3])).sum().backward()
    >>> clip_grad_norm_(table.parameters(), 1.0)
    tensor(3.1623)
    """
    norm_type = float(norm_type)
    if norm_type < 0:  # Such a norm would depend on the zeros that are not stored.
        raise ValueError(f"norm_type is {norm_type}, expected at least 0")
    with with_final_gradients(_listed(parameters)) as params, _plain_gradients(params) as grads:
        terms = _terms_of_norm(params, grads, norm_type)
        norm = torch.nn.utils.get_total_norm(terms, norm_type, error_if_nonfinite, foreach)
        wide = [_holding(grad) for grad in grads if grad.dtype not in HALVES]
        torch.nn.utils.clip_grads_with_norm_(wide, max_norm, norm, foreach)
        # On CUDA torch would first round the factor to half, where it can vanish.
        for grad in (g for g in grads if g.dtype in HALVES):
            factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
            grad.copy_(grad.float().mul_(factor.to(grad.device)))
    return replicated_like(norm, params)


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """`torch.nn.utils.clip_grad_value_` for dense and sparse gradients together.

    Sparse gradients are replaced by merged ones.

    >>> table = torch.nn.Embedding(5, 1, sparse=True)
    >>> table(torch.tensor([0, 0, 3])).sum().backward()
    >>> clip_grad_value_(table.parameters(), 1.5)
    >>> table.weight.grad.values().tolist()
    [[1.5], [1.0]]
    """
    if not clip_value >= 0:
        raise ValueError(f"clip_value is {clip_value}, expected at least 0")
    with with_final_gradients(_listed(parameters)) as params, _plain_gradients(params) as grads:
        if grads:  # torch raises on an empty list.
            torch.nn.utils.clip_grad_value_(map(_holding, grads), clip_value, foreach)

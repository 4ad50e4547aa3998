"""Gradient clipping. Repeated rows are merged first, since their sum is the gradient."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from paddle_ops._core.checks import HALVES, accumulator_dtype
from paddle_ops.rows.selected_rows import SelectedRows


def _merged(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. Halves stay in float32 until clipped, as their sums may overflow."""
    dtype = accumulator_dtype(grad.dtype)
    if grad.sparse_dim() == 1:
        merged = SelectedRows.from_torch(grad).to(dtype).merge()
        return merged.rows[None], merged.values
    grad = grad.to(dtype, copy=True).coalesce()
    return grad.indices(), grad.values()


@contextmanager
def _with_dense_gradients(parameters: Tensor | Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Lends torch a stand-in for each sparse parameter, whose gradient is the merged values."""
    lent, sparse = [], []
    for param in [parameters] if isinstance(parameters, Tensor) else parameters:
        if param.grad is not None and param.grad.is_sparse:
            indices, values = _merged(param.grad)
            sparse.append((param, param.grad.dtype, indices, values))
            param = values.detach()
            param.grad = values
        lent.append(param)
    yield lent
    for param, dtype, indices, values in sparse:
        param.grad = torch.sparse_coo_tensor(
            indices,
            values.to(dtype),
            param.shape,
            device=values.device,
            check_invariants=False,
            is_coalesced=True,
        )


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
    with _with_dense_gradients(parameters) as lent:
        grads = [p.grad for p in lent if p.grad is not None and p.grad.numel() > 0]
        parts = [
            torch.linalg.vector_norm(g, norm_type, dtype=torch.float32) if g.dtype in HALVES else g
            for g in grads
        ]
        norm = torch.nn.utils.get_total_norm(parts, norm_type, error_if_nonfinite, foreach)
        torch.nn.utils.clip_grads_with_norm_(
            [p for p in lent if p.grad is not None and p.grad.dtype not in HALVES],
            max_norm,
            norm,
            foreach,
        )
        # On CUDA torch would first round the factor to half, where it can vanish.
        for grad in (g for g in grads if g.dtype in HALVES):
            factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
            grad.copy_(grad.float().mul_(factor.to(grad.device)))
    return norm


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
    with _with_dense_gradients(parameters) as lent:
        if any(param.grad is not None for param in lent):  # torch raises on an empty list.
            torch.nn.utils.clip_grad_value_(lent, clip_value, foreach)

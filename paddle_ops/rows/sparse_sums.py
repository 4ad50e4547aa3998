"""Makes a sparse gradient of merged rows, also in float16, whose range a sum can exceed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.modes import is_plain
from paddle_ops._core.torch_private import no_torch_dispatch, no_torch_function

_LARGEST_HALF = torch.finfo(torch.float16).max
_ADDITIONS = torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor


def as_sparse(
    indices: Tensor, sums: Tensor, shape: Sequence[int], dtype: torch.dtype, most_terms: int
) -> Tensor:
    """A COO tensor of `dtype`, from sorted and distinct `indices [sparse dims, n]` and their sums.

    A sum that float16 cannot hold is stored as equal parts under one index, which optimizers add
    up in float32. No sum gets more than `most_terms` parts, the number that it was formed from.
    """
    count = len(sums)
    if dtype == torch.float16 and sums.numel() > 0:
        indices, sums = _within_float16(indices, sums, most_terms)
    return torch.sparse_coo_tensor(
        indices,
        sums.to(dtype),
        tuple(shape),
        device=sums.device,
        check_invariants=False,
        is_coalesced=len(sums) == count,
    )


def _within_float16(indices: Tensor, sums: Tensor, most_terms: int) -> tuple[Tensor, Tensor]:
    largest = sums.detach().nan_to_num(0, 0, 0).abs_().reshape(len(sums), -1).amax(1)
    parts = (largest / _LARGEST_HALF).ceil_().clamp_(min=1)
    extra = int(parts.sum(dtype=torch.float64)) - len(sums)
    if not 0 < extra < most_terms:  # With more, a single term has overflowed.
        return indices, sums
    shares = sums / parts.view(-1, *[1] * (sums.dim() - 1))
    which = torch.repeat_interleave(parts.long(), output_size=len(sums) + extra)
    return indices[:, which], shares[which]


def accumulable(grad: Tensor) -> Tensor:
    """For a backward function to return. On the CPU, torch cannot add float16 sparse tensors."""
    is_addable = grad.dtype != torch.float16 or not grad.is_cpu
    if is_addable or grad.requires_grad or not is_plain(grad):
        return grad
    return Tensor._make_subclass(_AddableHalves, grad)


class _AddableHalves(Tensor):
    """Supplies that sum to autograd. Every other result, `.grad` included, is a plain tensor."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with no_torch_dispatch():
            if kwargs or func not in _ADDITIONS or not all(map(_is_sparse_half, args)):
                return func(*args, **(kwargs or {}))
            first, second = args
            wide = (first.float() + second.float()).coalesce()
            terms = first._nnz() + second._nnz()
            total = as_sparse(wide._indices(), wide._values(), wide.shape, torch.float16, terms)
            is_in_place = func is _ADDITIONS[1]
            return first.copy_(total) if is_in_place else Tensor._make_subclass(cls, total)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _is_sparse_half(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_sparse and x.dtype == torch.float16

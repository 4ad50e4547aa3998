"""Brings tensors of any strides into the form that kernels read: rows of adjacent elements."""

from torch import Tensor

from paddle_ops._core.library import declare_kernel

transpose_out = declare_kernel("transpose_out", "Tensor(a!) out, Tensor x")


def row_major(x: Tensor) -> Tensor:
    """`x` itself if its rows are contiguous, however far apart, and otherwise a copy."""
    if x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1):
        return x
    if x.dim() == 2 and x.stride(0) == 1:
        copy = x.new_empty(*x.shape)
        transpose_out(copy, x.T)
        return copy
    return x.contiguous()


def optional_rows(x: Tensor | None) -> Tensor | None:
    return None if x is None else row_major(x)


def optional_array(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def as_one_row(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous().unsqueeze(0)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether the storages overlap. Distinct ones can, as when both come from one NumPy array."""
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()

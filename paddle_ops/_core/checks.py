"""Argument checks. Each names the argument, the bad value and what was expected."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32)
MAX_SIZE = 2**31 - 1  # Indices and positions are stored as int32.
_STRIDED = torch.strided

Value = TypeVar("Value")


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _refuse_tensor(
    name: str, tensor: Any, dtypes: Sequence[torch.dtype], dims: Sequence[int]
) -> NoReturn:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor, got a sparse or nested one")
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected {expected}")
    expected = " or ".join(str(dim) for dim in dims)
    raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {expected} dimensions")


def check_tensor(
    name: str, tensor: Any, dims: Sequence[int] = (), dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """`tensor` must be dense, with one of `dtypes`, and one of `dims` if any are given."""
    if not (
        isinstance(tensor, Tensor)
        and tensor.dtype in dtypes
        and tensor.layout is _STRIDED
        and not tensor.is_nested
        and (not dims or tensor.ndim in dims)
    ):
        _refuse_tensor(name, tensor, dtypes, dims)


check_floats = check_tensor


def check_integers(name: str, tensor: Any, dims: Sequence[int] = (1,)) -> None:
    check_tensor(name, tensor, dims, INTEGERS)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected {device} like the other operands")


def check_all_or_none_meta(*args: Any) -> None:
    """One meta tensor sends a call to no kernel, which would leave a real result uninitialised."""
    devices = {x.device.type for x in args if isinstance(x, Tensor)}
    if "meta" in devices and len(devices) > 1:
        raise ValueError(
            f"the operands are on {' and '.join(sorted(devices))}, expected one device"
        )


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)}")


def check_like(name: str, tensor: Any, like: Tensor, shape: Sequence[int] | None = None) -> None:
    """`tensor` must share the dtype and device of `like`, and have `shape` if that is given."""
    check_tensor(name, tensor, (), (like.dtype,))
    if tensor.device != like.device:
        check_device(name, tensor, like.device)
    if shape is not None:
        check_shape(name, tensor, shape)


def check_entry_count(name: str, indices: Tensor) -> None:
    """Precedes any copy of them. A symbolic count is checked when the traced program runs."""
    count = indices.shape[0]
    if isinstance(count, int) and count > MAX_SIZE:
        raise ValueError(f"{name} has {count} entries, but the limit is {MAX_SIZE}")


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether the storages overlap. Distinct ones can, as when both come from one NumPy array."""
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()


def check_accumulate(out: object, accumulate: bool) -> None:
    if accumulate and out is None:
        raise ValueError("accumulate=True needs an `out` to add to")


def as_int(name: str, value: Any, least: int | None = None) -> int:
    if type(value) is int and (least is None or value >= least):
        return value
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    number: Any = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}, expected at least {least}")
    return number


def as_float(name: str, value: Any) -> float:
    """Refuses tensors, whose gradient a conversion would drop silently."""
    if type(value) is float:
        return value
    if isinstance(value, (Tensor, str)) or not (
        isinstance(value, int | float) or hasattr(value, "__float__")
    ):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def choose(name: str, key: Any, options: Mapping[str, Value]) -> Value:
    if not isinstance(key, str) or key not in options:
        raise ValueError(f"{name} is {key!r}, expected one of {', '.join(options)}")
    return options[key]

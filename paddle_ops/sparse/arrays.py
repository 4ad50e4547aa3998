"""The one conversion from NumPy arrays and lists, for every constructor. NumPy is optional."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import check_integers, check_shape


def _is_array(x: Any) -> bool:
    return not isinstance(x, Tensor | list | tuple | None) and hasattr(x, "__array_interface__")


def _exact_copy(array: Any, dtype: str) -> Tensor | None:
    """A native, contiguous copy of any view, or None if it would change a number."""
    import numpy as np

    with np.errstate(all="ignore"):
        copy = np.array(array, dtype, order="C")
        is_wider = array.dtype.itemsize < copy.dtype.itemsize or array.dtype.name == dtype
        is_exact = is_wider or np.array_equal(
            copy.astype(np.longdouble), array.astype(np.longdouble), equal_nan=True
        )
        # Where a long double is only a double, it cannot tell large integers apart.
        if not is_wider and array.dtype.kind != "f":
            is_exact = is_exact and np.array_equal(copy.astype(array.dtype), array)
    return torch.from_numpy(copy) if is_exact else None


def index_tensor(name: str, indices: Any, dims: tuple[int, ...] = (1,)) -> Tensor:
    """From a tensor, a list, or a NumPy array of any integer type."""
    if _is_array(indices):
        if indices.dtype.kind not in "iu" and indices.size:
            raise TypeError(f"{name} has dtype {indices.dtype}, expected integers")
        copy = _exact_copy(indices, "int32" if indices.dtype.name == "int32" else "int64")
        if copy is None:
            raise IndexError(f"{name} holds {indices.max()}, which does not fit in int64")
        indices = copy
    elif dims == (2,) and isinstance(indices, list | tuple) and len(indices) == 2:
        first, second = (index_tensor(f"{name}[{i}]", indices[i]) for i in (0, 1))
        check_shape(f"{name}[1]", second, first.shape)
        indices = torch.stack([first, second])
    elif not isinstance(indices, Tensor):
        indices = torch.as_tensor(indices)
        indices = indices if indices.numel() else indices.long()
    check_integers(name, indices, dims)
    return indices


def value_tensor(values: Any) -> Any:
    """Copies a NumPy array into floats that hold its numbers exactly. Anything else passes."""
    if not _is_array(values):
        return values
    kind, name = values.dtype.kind, values.dtype.name
    if kind not in "biuf":
        raise TypeError(f"values has dtype {values.dtype}, expected real numbers")
    copy = _exact_copy(values, name if name in ("float16", "float32") else "float64")
    if copy is None:
        raise ValueError(
            f"values holds {values.dtype} numbers that not even float64 can represent exactly; "
            "round them first with .astype(float)"
        )
    if kind == "f":
        return copy
    narrow = copy.to(torch.get_default_dtype())
    return narrow if torch.equal(narrow.double(), copy) else copy

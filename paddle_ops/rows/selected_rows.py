"""SelectedRows: a few rows of a tall tensor that is zero elsewhere."""

from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from paddle_ops._core.checks import (
    as_float,
    as_int,
    check_device,
    check_floats,
    check_integers,
    check_like,
    choose,
)
from paddle_ops._core.containers import check_format, register_container, stored
from paddle_ops._core.modes import (
    is_plain,
    refuse_derivatives,
)
from paddle_ops._core.movable import Change, Movable, assignable
from paddle_ops.rows.update import AddRows, add_rows_
from paddle_ops.segments.checked import checked_indices
from paddle_ops.segments.group import GroupRows
from paddle_ops.segments.layout import Segments, poolings
from paddle_ops.segments.reduce import SegmentReduce

_REDUCTIONS = poolings("sum", "mean")


@assignable
@dataclass(frozen=True, eq=False)
class SelectedRows(Movable):
    """Row `rows[i]` of a tensor `[height, ...]` holds `values[i]`. Repeated rows add up.

    Construction copies nothing and does not read the rows; the methods that use them check them.

    Args:
        rows: int64 or int32 `[K]`, in any order.
        values: `[K, ...]`.
        height: any int64.

    >>> s = SelectedRows(torch.tensor([2, 0, 2]), torch.tensor([[1.0], [2.0], [3.0]]), 3)
    >>> s.to_dense().flatten()
    tensor([2., 0., 4.])
    """

    rows: Tensor
    values: Tensor
    height: int

    def __post_init__(self) -> None:
        if isinstance(self.rows, torch.fx.Proxy):
            return  # Dynamo rebuilds the operands of `s + tensor` from graph nodes.
        check_integers("rows", self.rows)
        check_floats("values", self.values)
        check_device("rows", self.rows, self.values.device)
        if self.values.dim() == 0 or self.values.shape[0] != self.rows.shape[0]:
            raise ValueError(
                f"values has shape {list(self.values.shape)}, "
                f"expected one row for each of the {self.rows.shape[0]} entries of rows"
            )
        object.__setattr__(self, "height", as_int("height", self.height, least=0))
        if self.height > 2**63 - 1:
            raise ValueError(f"height is {self.height}, expected it to fit in int64")

    @classmethod
    def from_torch(cls, tensor: Tensor) -> "SelectedRows":
        """Views a COO tensor with one sparse dimension, such as a sparse embedding's gradient.

        >>> SelectedRows.from_torch(torch.tensor([[0.0], [5.0]]).to_sparse(1)).rows
        tensor([1])
        """
        if not isinstance(tensor, Tensor) or tensor.layout != torch.sparse_coo:
            got = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"expected a torch sparse COO tensor, got {got}")
        if tensor.sparse_dim() != 1:
            raise ValueError(f"the tensor has {tensor.sparse_dim()} sparse dimensions, expected 1")
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor = tensor.coalesce()  # torch differentiates the values of no other.
            return cls(tensor.indices()[0], tensor.values(), tensor.shape[0])
        return cls(tensor._indices()[0], tensor._values(), tensor.shape[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, *self.values.shape[1:])

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def _changed(self, indices: Change, values: Change) -> "SelectedRows":
        return SelectedRows(indices(self.rows), values(self.values), self.height)

    def to_dense(self) -> Tensor:
        """The tensor `[height, ...]`. Differentiable in `values`.

        >>> SelectedRows(torch.tensor([1, 1]), torch.ones(2), 3).to_dense()
        tensor([0., 2., 0.])
        """
        return AddRows(self.values, None, self.rows.long(), self.height).apply()

    def to_torch(self) -> Tensor:
        """An uncoalesced COO tensor on the same memory, fit for a parameter's `.grad`.

        >>> SelectedRows(torch.tensor([1]), torch.ones(1, 2), 3).to_torch().shape
        torch.Size([3, 2])
        """
        checked_indices(
            self.rows, self.height, "rows", waits=False, wide=True
        )  # torch would trust them.
        return torch.sparse_coo_tensor(
            self.rows.long()[None],
            self.values,
            self.shape,
            device=self.values.device,
            check_invariants=False,
        )

    def merge(self, reduce: str = "sum") -> "SelectedRows":
        """Combines repeated rows by "sum" or "mean". The rows come out sorted and unique.

        Differentiable in `values`. Time and memory do not depend on `height`.

        >>> s = SelectedRows(torch.tensor([2, 0, 2]), torch.tensor([1.0, 2.0, 3.0]), 3).merge()
        >>> s.rows, s.values
        (tensor([0, 2]), tensor([2., 4.]))
        """
        pooling = choose("reduce", reduce, _REDUCTIONS)
        rows, offsets, order = GroupRows(self.rows, self.height).apply()
        groups = Segments(offsets, order=order)
        values = SegmentReduce(self.values, pooling=pooling, segments=groups).apply()
        return SelectedRows(rows, values, self.height)

    def add_to_(self, dense: Tensor, *, alpha: float = 1) -> Tensor:
        """Adds `alpha` times these rows to `dense [height, ...]` in place, and returns it.

        >>> SelectedRows(torch.tensor([1, 1]), torch.ones(2), 3).add_to_(torch.ones(3), alpha=-2)
        tensor([ 1., -3.,  1.])
        """
        check_like("dense", dense, self.values, self.shape)
        refuse_derivatives("add_to_", dense, self.values)
        rows, alpha = self.rows.long(), as_float("alpha", alpha)
        if not is_plain(dense, self.values):
            return dense.copy_(AddRows(self.values, dense, rows, self.height, alpha).apply())
        add_rows_(dense, self.values, rows, alpha)
        return dense

    # There is no `dense + s`: with it, `p += s` would rebind p and leave the parameter unchanged.
    @overload
    def __add__(self, other: "SelectedRows") -> "SelectedRows": ...
    @overload
    def __add__(self, other: Tensor) -> Tensor: ...
    def __add__(self, other: "SelectedRows | Tensor") -> "SelectedRows | Tensor":
        """Concatenates two SelectedRows, keeping repeats, or adds to a copy of a tensor."""
        if isinstance(other, Tensor):
            check_like("the dense operand", other, self.values, self.shape)
            return AddRows(self.values, other, self.rows.long(), self.height).apply()
        if not isinstance(other, SelectedRows):
            return NotImplemented
        check_like("the second operand", other.values, self.values)
        if other.shape != self.shape:
            raise ValueError(
                f"the second operand has shape {list(other.shape)}, expected {list(self.shape)}"
            )
        rows, values = torch.cat([self.rows, other.rows]), torch.cat([self.values, other.values])
        return SelectedRows(rows, values, self.height)

    def __mul__(self, scalar: float | Tensor) -> "SelectedRows":
        if isinstance(scalar, Tensor) and scalar.dim() > 0:
            raise ValueError(f"the factor has shape {list(scalar.shape)}, expected a scalar")
        factor = scalar if isinstance(scalar, Tensor) else as_float("the factor", scalar)
        return SelectedRows(self.rows, self.values * factor, self.height)

    def __rmul__(self, scalar: float) -> "SelectedRows":
        return self * as_float("a factor on the left", scalar)

    def __getstate__(self) -> dict[str, Any]:
        return stored(rows=self.rows, values=self.values, height=self.height)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, "SelectedRows")
        self.__dict__.update(rows=state["rows"], values=state["values"], height=state["height"])


def _unflatten(leaves: Any, height: int) -> SelectedRows:
    """Skips the checks, since torch also fills containers with placeholders."""
    rows, values = leaves
    result = object.__new__(SelectedRows)
    result.__setstate__(stored(rows=rows, values=values, height=height))
    return result


register_container(SelectedRows, lambda s: ([s.rows, s.values], s.height), _unflatten)

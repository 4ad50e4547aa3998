"""SparseMatrix: an immutable pattern and a tensor of values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import paddle_ops
from paddle_ops._core.checks import check_device, check_floats, check_shape
from paddle_ops._core.containers import (
    check_format,
    register_container,
    stored,
    unpickled_tensors_are_filled,
)
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.segments.checked import checked_offsets
from paddle_ops.segments.convert import Coordinates
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import lend, own
from paddle_ops.sparse import interop
from paddle_ops.sparse.pattern import checked_order, compressed_pattern, coordinate_pattern


# Dynamo traces `@` on a frozen dataclass, but not on a plain class.
@dataclass(frozen=True, eq=False, repr=False)
class SparseMatrix:
    """A sparse matrix. Build one with `csr`, `csc`, `coo` or a `from_` method.

    `values` is `[nnz]`, or `[nnz, H]` for H heads, or None for all ones. It and its gradient keep
    the order in which the entries were given. Entries may be unsorted or repeated.

    >>> m = SparseMatrix.csr([0, 2, 3], [1, 0, 1], torch.tensor([1.0, 2.0, 3.0]), (2, 2))
    >>> m @ torch.tensor([[1.0], [10.0]])
    tensor([[12.],
            [30.]])
    """

    pattern: Segments
    values: Tensor | None

    @classmethod
    def csr(
        cls, indptr: Tensor, indices: Tensor, values: Tensor | None, shape: Sequence[int]
    ) -> "SparseMatrix":
        """Row i has the columns `indices[indptr[i]:indptr[i + 1]]`. Both are checked and copied.

        >>> SparseMatrix.csr([0, 1, 1], [1], None, (2, 2)).to_dense().tolist()
        [[0.0, 1.0], [0.0, 0.0]]
        """
        return cls(compressed_pattern(indptr, indices, shape, False), None).with_values(values)

    @classmethod
    def csc(
        cls, indptr: Tensor, indices: Tensor, values: Tensor | None, shape: Sequence[int]
    ) -> "SparseMatrix":
        """Column j has the rows `indices[indptr[j]:indptr[j + 1]]`. Both are checked and copied.

        >>> SparseMatrix.csc([0, 1, 1], [1], None, (2, 2)).to_dense().tolist()
        [[0.0, 0.0], [1.0, 0.0]]
        """
        return cls(compressed_pattern(indptr, indices, shape, True), None).with_values(values)

    @classmethod
    def coo(
        cls, rows: Tensor, cols: Tensor, values: Tensor | None, shape: Sequence[int]
    ) -> "SparseMatrix":
        """From an edge list `rows [nnz]`, `cols [nnz]` in any order.

        >>> SparseMatrix.coo([1, 0], [0, 1], torch.tensor([5.0, 7.0]), (2, 2)).to_dense().tolist()
        [[0.0, 7.0], [5.0, 0.0]]
        """
        return cls(coordinate_pattern(rows, cols, shape), None).with_values(values)

    @classmethod
    def from_dense(cls, dense: Tensor) -> "SparseMatrix":
        """Keeps the non-zero elements of `[rows, columns]`, row by row. Differentiable in them.

        >>> SparseMatrix.from_dense(torch.eye(3)).nnz
        3
        """
        pattern, values = interop.parts_of_dense(dense)
        return cls(pattern, values)

    @classmethod
    def from_torch(cls, tensor: Tensor) -> "SparseMatrix":
        """From a 2-D torch CSR, CSC or COO tensor, whose values it shares.

        >>> SparseMatrix.from_torch(torch.eye(2).to_sparse()).shape
        (2, 2)
        """
        pattern, values = interop.parts_of_torch(tensor)
        return cls(pattern, None).with_values(values)

    @classmethod
    def from_scipy(cls, matrix: Any) -> "SparseMatrix":
        """Copies a SciPy sparse matrix or array. Integer and boolean values become floats.

        >>> import scipy.sparse
        >>> SparseMatrix.from_scipy(scipy.sparse.eye(3)).values
        tensor([1., 1., 1.], dtype=torch.float64)
        """
        pattern, values = interop.parts_of_scipy(matrix)
        return cls(pattern, None).with_values(values)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def nnz(self) -> int:
        """The number of stored entries, repeats and stored zeros included."""
        return self.pattern.nnz

    @property
    def device(self) -> torch.device:
        return self.pattern.offsets.device

    @property
    def dtype(self) -> torch.dtype | None:
        return None if self.values is None else self.values.dtype

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, which shares everything and keeps the order of `values`."""
        return SparseMatrix(self.pattern.t(), self.values)

    def with_values(self, values: Tensor | None) -> "SparseMatrix":
        """The same pattern with `values [nnz]` or `[nnz, H]`. Nothing is copied or rebuilt.

        >>> SparseMatrix.from_dense(torch.eye(2)).with_values(torch.tensor([2.0, 3.0])).values
        tensor([2., 3.])
        """
        if values is not None:
            check_floats("values", values, (1, 2))
            check_device("values", values, self.device)
            if values.shape[0] != self.nnz:
                check_shape("values", values, (self.nnz, *values.shape[1:]))
        return SparseMatrix(self.pattern, values)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The int64 row and column of each entry, `[nnz]` each, in the order of `values`.

        >>> SparseMatrix.csc([0, 1, 2], [1, 0], None, (2, 2)).coordinates()
        (tensor([1, 0]), tensor([0, 1]))
        """
        rows, columns = Coordinates(self.pattern).apply()
        return rows.long(), columns.long()

    def to(self, *args: Any, **kwargs: Any) -> "SparseMatrix":
        """Like `Tensor.to`. The dtype applies to the values alone.

        >>> SparseMatrix.from_dense(torch.eye(2)).to(torch.float64).dtype
        torch.float64
        """
        values = None if self.values is None else self.values.to(*args, **kwargs)
        probe = torch.empty(0, device=self.device).to(*args, **kwargs) if values is None else values
        moved: list[Any] = [
            x.to(probe.device) if isinstance(x, Tensor) else x for x in self.pattern
        ]
        pattern = self.pattern if moved[0] is self.pattern.offsets else own(Segments(*moved))
        return SparseMatrix(pattern, None).with_values(values)

    def to_dense(self) -> Tensor:
        """`[rows, columns]`, or `[rows, columns, H]`. Repeats add up. Differentiable.

        >>> SparseMatrix.csr([0, 2], [1, 1], None, (1, 2)).to_dense()
        tensor([[0., 2.]])
        """
        cells = self._cells().to_dense()
        return cells.view(*self.shape, *cells.shape[1:])

    def to_torch(self) -> Tensor:
        """A torch CSR tensor, or CSC if this is stored by columns: sorted, summed and detached.

        >>> SparseMatrix.csr([0, 3], [1, 0, 1], None, (1, 2)).to_torch().values()
        tensor([1., 2.])
        """
        by_columns = self.pattern.transposed
        with torch.no_grad():
            cells = (self.T if by_columns else self)._cells().merge()
        return interop.torch_from_cells(cells.rows, cells.values, self.shape, by_columns)

    def to_scipy(self) -> Any:
        """A SciPy CSR or CSC array, like `to_torch`. Half precision becomes float32.

        >>> SparseMatrix.from_dense(torch.eye(2)).to_scipy().toarray().tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        return interop.scipy_from_torch(self.to_torch())

    def _cells(self) -> SelectedRows:
        """The entries as rows of the flattened matrix."""
        (rows, columns), (height, width) = self.coordinates(), self.shape
        return SelectedRows(rows * width + columns, values_or_ones(self), height * width)

    def __matmul__(self, other: "Tensor | SparseMatrix") -> Tensor:
        return paddle_ops.matmul(self, other)  # Its module needs this class.

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return paddle_ops.matmul(other, self)

    def __repr__(self) -> str:
        values = "None" if self.values is None else f"{self.dtype}{list(self.values.shape)}"
        return (
            f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, values={values}, "
            f"device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return stored(values=self.values, **self.pattern._asdict())

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, "SparseMatrix")
        pattern = Segments(*(state[name] for name in Segments._fields))
        # Kernels check ranges on every call, but would not notice entries that are left out.
        if unpickled_tensors_are_filled():
            checked_offsets(pattern.offsets, pattern.nnz, "indptr")
            if pattern.order is not None:
                checked_order(pattern.order, pattern.nnz)
            own(pattern)
        object.__setattr__(self, "pattern", pattern)
        object.__setattr__(self, "values", state["values"])


def values_or_ones(m: SparseMatrix) -> Tensor:
    return torch.ones(m.nnz, device=m.device) if m.values is None else m.values


def as_sparse(operand: Any) -> SparseMatrix | None:
    """The operand as a SparseMatrix, or None if it is not sparse."""
    if isinstance(operand, SparseMatrix):
        return operand
    if isinstance(operand, Tensor) and operand.layout in interop.SPARSE_LAYOUTS:
        return SparseMatrix.from_torch(operand)
    return None


def require_sparse(name: str, operand: Any) -> SparseMatrix:
    if (matrix := as_sparse(operand)) is None:
        raise TypeError(
            f"{name} must be a SparseMatrix or a torch sparse tensor, got {type(operand).__name__}"
        )
    return matrix


def _flatten(m: SparseMatrix) -> tuple[list[Any], Any]:
    lend(m.pattern)
    return [*m.pattern[:3], m.values], list(m.pattern[3:])


def _unflatten(leaves: Any, context: Any) -> SparseMatrix:
    *tensors, values = leaves
    return SparseMatrix(Segments(*tensors, *context), values)


register_container(SparseMatrix, _flatten, _unflatten)

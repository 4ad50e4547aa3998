"""SparseMatrix: an immutable pattern and a tensor of values."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

import paddle_ops
from paddle_ops._core.checks import (
    as_float,
    as_int,
    check_device,
    check_floats,
    check_like,
    check_shape,
    choose,
)
from paddle_ops._core.containers import check_format, stored, unpickled_tensors_are_filled
from paddle_ops._core.movable import Change, Movable, assignable
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.segments.checked import checked_offsets
from paddle_ops.segments.convert import Coordinates
from paddle_ops.segments.layout import Segments, poolings
from paddle_ops.segments.plans import own, own_copy
from paddle_ops.segments.reduce import segment_sum
from paddle_ops.sparse import algebra, interop
from paddle_ops.sparse.arrays import index_tensor, value_tensor
from paddle_ops.sparse.pattern import (
    checked_order,
    compressed_pattern,
    coordinate_pattern,
)

_MERGES = poolings("sum", "mean", "max", "min")
_NORMALIZED_DIMS = {"symmetric": 1, "rows": 1, "columns": 0}


@assignable
@dataclass(frozen=True, eq=False, repr=False)
class SparseMatrix(Movable):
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
    def _of(cls, pattern: Segments, values: Any) -> "SparseMatrix":
        return cls(pattern, None).with_values(value_tensor(values))

    @classmethod
    def csr(
        cls, indptr: Tensor, indices: Tensor, values: Tensor | None, shape: Sequence[int]
    ) -> "SparseMatrix":
        """Row i has the columns `indices[indptr[i]:indptr[i + 1]]`. Both are checked and copied.

        >>> SparseMatrix.csr([0, 1, 1], [1], None, (2, 2)).to_dense().tolist()
        [[0.0, 1.0], [0.0, 0.0]]
        """
        return cls._of(compressed_pattern(indptr, indices, shape, False), values)

    @classmethod
    def csc(
        cls, indptr: Tensor, indices: Tensor, values: Tensor | None, shape: Sequence[int]
    ) -> "SparseMatrix":
        """Column j has the rows `indices[indptr[j]:indptr[j + 1]]`. Both are checked and copied.

        >>> SparseMatrix.csc([0, 1, 1], [1], None, (2, 2)).to_dense().tolist()
        [[0.0, 0.0], [1.0, 0.0]]
        """
        return cls._of(compressed_pattern(indptr, indices, shape, True), values)

    @classmethod
    def coo(
        cls, rows: Tensor, cols: Tensor, values: Tensor | None, shape: Sequence[int]
    ) -> "SparseMatrix":
        """From an edge list `rows [nnz]`, `cols [nnz]` in any order.

        >>> SparseMatrix.coo([1, 0], [0, 1], torch.tensor([5.0, 7.0]), (2, 2)).to_dense().tolist()
        [[0.0, 7.0], [5.0, 0.0]]
        """
        return cls._of(coordinate_pattern(rows, cols, shape), values)

    @classmethod
    def from_edge_index(
        cls, edge_index: Tensor, values: Tensor | None = None, *, num_nodes: int | Sequence[int]
    ) -> "SparseMatrix":
        """From sources and targets `[2, edges]`. Row i lists the sources of the edges into node i.

        `num_nodes` is one number, or `(sources, targets)` for a bipartite graph.

        >>> SparseMatrix.from_edge_index([[0], [1]], num_nodes=2).to_dense().tolist()
        [[0.0, 0.0], [1.0, 0.0]]
        """
        edge_index = index_tensor("edge_index", edge_index, (2,))
        check_shape("edge_index", edge_index, (2, edge_index.shape[1]))
        counts: Any = num_nodes
        is_number = isinstance(counts, int | torch.SymInt)  # A traced size has no attributes.
        is_pair = not is_number and (isinstance(counts, Sequence) or getattr(counts, "ndim", 0) > 0)
        if is_pair and len(counts) != 2:
            raise ValueError(f"num_nodes is {counts}, expected an int or (sources, targets)")
        sources, targets = (
            as_int("num_nodes", n, 0) for n in (counts if is_pair else [counts] * 2)
        )
        names = "edge_index[1]", "edge_index[0]"
        pattern = coordinate_pattern(edge_index[1], edge_index[0], (targets, sources), names)
        return cls._of(pattern, values)

    @classmethod
    def block_diag(cls, matrices: Iterable["SparseMatrix"]) -> "SparseMatrix":
        """The matrices along a diagonal, as one batch of graphs. Their values follow each other.

        >>> m = SparseMatrix.from_dense(torch.tensor([[1.0, 2.0]]))
        >>> SparseMatrix.block_diag([m, m]).to_dense().tolist()
        [[1.0, 2.0, 0.0, 0.0], [0.0, 0.0, 1.0, 2.0]]
        """
        blocks = [require_sparse("each matrix", m) for m in matrices]
        if not blocks:
            raise ValueError("matrices is empty, expected at least one matrix")
        pattern, values = algebra.block_diagonal([(m.pattern, m.values) for m in blocks])
        return cls(pattern, values)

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
        """Copies a SciPy sparse matrix or array. Integers and booleans become exact floats.

        >>> import scipy.sparse
        >>> SparseMatrix.from_scipy(scipy.sparse.eye(3)).values
        tensor([1., 1., 1.], dtype=torch.float64)
        """
        m = cls._of(*interop.parts_of_scipy(matrix))
        if matrix.dtype.kind == "b" and (distinct := m.coalesce("max")).nnz < m.nnz:
            return distinct  # In SciPy, a repeated True is still True.
        return m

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
    def requires_grad(self) -> bool:
        return self.values is not None and self.values.requires_grad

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

    def _changed(self, indices: Change, values: Change) -> "SparseMatrix":
        moved: list[Any] = [indices(x) if isinstance(x, Tensor) else x for x in self.pattern]
        m = SparseMatrix(own_copy(Segments(*moved), self.pattern), None)
        return m if self.values is None else m.with_values(values(self.values))

    def sum(self, dim: int) -> Tensor:
        """Each row's sum for `dim=1`, and each column's for `dim=0`; with heads, `[size, H]`.

        >>> SparseMatrix.from_dense(torch.tensor([[1.0, 2.0]])).sum(1)
        tensor([3.])
        """
        pattern = self.pattern if _is_last(dim) else self.pattern.t()
        return segment_sum(values_or_ones(self), pattern)

    def coalesce(self, reduce: str = "sum") -> "SparseMatrix":
        """Sorts the entries by row and column. Repeats combine by "sum", "mean", "max" or "min".

        >>> SparseMatrix.csr([0, 3], [1, 0, 1], None, (1, 2)).coalesce().values
        tensor([1., 2.])
        """
        choose("reduce", reduce, _MERGES)
        return SparseMatrix(*algebra.merged([self.pattern], self.values, reduce))

    def with_self_loops(self, fill: float = 1.0) -> "SparseMatrix":
        """Appends an entry worth `fill` at each place of the diagonal that has none.

        >>> SparseMatrix.coo([0], [0], torch.tensor([5.0]), (2, 2)).with_self_loops().values
        tensor([5., 1.])
        """
        fill = as_float("fill", fill)
        return SparseMatrix(*algebra.with_self_loops(self.pattern, self.values, fill))

    def normalized(self, kind: str = "symmetric") -> "SparseMatrix":
        """Divides each entry by the sum of its row ("rows") or of its column ("columns").

        "symmetric" divides entry (i, j) by the roots of the sums of rows i and j, as a GCN does.
        A sum of zero gives zeros.

        >>> SparseMatrix.from_dense(torch.tensor([[1.0, 3.0]])).normalized("rows").values
        tensor([0.2500, 0.7500])
        """
        pattern = self.pattern if choose("kind", kind, _NORMALIZED_DIMS) else self.pattern.t()
        is_symmetric = kind == "symmetric"
        if is_symmetric and self.shape[0] != self.shape[1]:
            raise ValueError(f"the matrix has shape {self.shape}, but 'symmetric' needs a square")
        values = algebra.normalized(pattern, values_or_ones(self), is_symmetric)
        return SparseMatrix(self.pattern, values)

    def masked(self, keep: Tensor) -> "SparseMatrix":
        """The entries for which the boolean `keep [nnz]` holds, in their order.

        >>> m = SparseMatrix.from_dense(torch.tensor([[1.0, -2.0]]))
        >>> m.masked(m.values > 0).values
        tensor([1.])
        """
        like = self.pattern.offsets.new_empty(0, dtype=torch.bool)
        check_like("keep", keep, like, (self.nnz,))
        return SparseMatrix(*algebra.masked(self.pattern, self.values, keep))

    def index_select(self, dim: int, index: Tensor) -> "SparseMatrix":
        """The rows (`dim=0`) or columns (`dim=1`) that `index` lists, in any order and any times.

        >>> SparseMatrix.from_dense(torch.eye(2)).index_select(0, [1, 1]).to_dense().tolist()
        [[0.0, 1.0], [0.0, 1.0]]
        """
        if _is_last(dim):
            return self.T.index_select(0, index).T
        index = index_tensor("index", index)
        return SparseMatrix(*algebra.selected_rows(self.pattern, self.values, index))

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

    @overload
    def __matmul__(self, other: "SparseMatrix") -> "SparseMatrix": ...
    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...
    def __matmul__(self, other: Any) -> Any:
        return paddle_ops.matmul(self, other)  # Its module needs this class.

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return paddle_ops.matmul(other, self)

    @overload
    def __add__(self, other: "SparseMatrix") -> "SparseMatrix": ...
    @overload
    def __add__(self, other: Tensor) -> Tensor: ...
    def __add__(self, other: Any) -> Any:
        """The coalesced sum of two sparse matrices, or a dense sum."""
        if (matrix := as_sparse(other)) is None:
            if not isinstance(other, Tensor):
                return NotImplemented
            m = self.with_values(other.new_ones(self.nnz)) if self.values is None else self
            cells = m._cells()
            check_like("the dense operand", other, cells.values, (*m.shape, *cells.shape[1:]))
            return (cells + other.flatten(0, 1)).view(other.shape)
        if matrix.shape != self.shape:
            raise ValueError(f"the second operand has shape {matrix.shape}, expected {self.shape}")
        values = algebra.joined_values([(m.pattern, m.values) for m in (self, matrix)])
        return SparseMatrix(*algebra.merged([self.pattern, matrix.pattern], values, "sum"))

    def __mul__(self, scalar: float | Tensor) -> "SparseMatrix":
        if not isinstance(scalar, Tensor):
            return self.with_values(values_or_ones(self) * as_float("the factor", scalar))
        if scalar.dim() > 0:
            raise ValueError(f"the factor has shape {list(scalar.shape)}, expected a scalar")
        if self.values is None and scalar.is_floating_point():
            return self.with_values(scalar.new_ones(self.nnz, device=self.device) * scalar)
        return self.with_values(values_or_ones(self) * scalar)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        values = "None" if self.values is None else f"{self.dtype}{list(self.values.shape)}"
        return (
            f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, values={values}, "
            f"device={self.device})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseMatrix":
        pattern = own_copy(deepcopy(self.pattern, memo), self.pattern)
        return SparseMatrix(pattern, deepcopy(self.values, memo))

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
        self.__dict__.update(pattern=pattern, values=state["values"])


def _is_last(dim: int) -> bool:
    if as_int("dim", dim) not in (-2, -1, 0, 1):
        raise ValueError(f"dim is {dim}, expected -2, -1, 0 or 1")
    return dim % 2 == 1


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

"""A sparse matrix as part of a model."""

from torch import Tensor

from paddle_ops.nn.matrix_module import MatrixModule
from paddle_ops.sparse.matrix import SparseMatrix, require_sparse

__all__ = ["SparseParameter"]


class SparseParameter(MatrixModule):
    """Holds a copy of `matrix`, so that `.to()`, `parameters()` and `state_dict()` include it.

    Calling it returns the current `SparseMatrix`. Its parameter `values` is `[nnz]` or `[nnz, H]`,
    in the given order, or None if the matrix has no values. Checkpoints work as for `SparseLinear`.

    >>> import torch
    >>> adjacency = SparseParameter(SparseMatrix.from_dense(torch.eye(2))).double()
    >>> (adjacency() @ torch.tensor([3.0, 4.0], dtype=torch.float64)).tolist()
    [3.0, 4.0]
    """

    def __init__(self, matrix: SparseMatrix | Tensor, requires_grad: bool = True) -> None:
        super().__init__()
        matrix = require_sparse("matrix", matrix)
        self.rows, self.columns = matrix.shape
        self._hold(matrix.pattern, matrix.values, requires_grad)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def forward(self) -> SparseMatrix:
        pattern, _ = self._pattern()
        return SparseMatrix(pattern, self.values)

    def extra_repr(self) -> str:
        return f"shape={self.matrix_shape}, nnz={self.indices.shape[0]}"

"""A held sparse matrix in stock operators."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paddle_ops.nn.parameters import as_parameter
from paddle_ops.nn.sparse_parameter import SparseParameter
from paddle_ops.nn.stock.segments import by_row, sums, take


@dataclass(frozen=True, eq=False)
class StockMatrix:
    """The part of `SparseMatrix` that needs none of our operators."""

    rows: Tensor
    columns: Tensor
    values: Tensor | None
    shape: tuple[int, int]

    @property
    def T(self) -> "StockMatrix":
        return StockMatrix(self.columns, self.rows, self.values, (self.shape[1], self.shape[0]))

    def coordinates(self) -> tuple[Tensor, Tensor]:
        return self.rows, self.columns

    def with_values(self, values: Tensor | None) -> "StockMatrix":
        return StockMatrix(self.rows, self.columns, values, self.shape)

    def to_dense(self) -> Tensor:
        values = self.rows.new_ones(self.rows.shape).float() if self.values is None else self.values
        cells = self.rows * self.shape[1] + self.columns
        return sums(values, cells, self.shape[0] * self.shape[1]).unflatten(0, self.shape)

    def __matmul__(self, x: Tensor) -> Tensor:
        if x.shape[0] != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {list(self.shape)} and {list(x.shape)}")
        terms, values = take(x, self.columns), self.values
        if values is not None:
            terms = terms * (by_row(values, terms) if values.dim() == 1 else values[..., None])
        return sums(terms, self.rows, self.shape[0])

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return (self.T @ x.transpose(0, -1)).transpose(0, -1)


class StockSparseParameter(torch.nn.Module):
    def __init__(self, layer: SparseParameter) -> None:
        super().__init__()
        self.shape = layer.matrix_shape
        self.register_parameter("values", as_parameter(layer, "values"))
        for name, index in zip(("rows", "columns"), layer.forward().coordinates()):
            self.register_buffer(name, index)

    def forward(self: Any) -> StockMatrix:
        return StockMatrix(self.rows, self.columns, self.values, self.shape)

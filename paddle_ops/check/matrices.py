"""The checks of sparse matrices."""

from typing import Any

import torch
from torch import Tensor

import paddle_ops as po
from paddle_ops.check import plain
from paddle_ops.check.case import Case, accumulated, added
from paddle_ops.check.sample import HEIGHT, Sample


def _product(reduce: str) -> Case:
    return Case(
        f"matmul {reduce}",
        lambda s: po.matmul(s.matrix, s.table, reduce=reduce),
        lambda s: plain.pool(s, s.values[:, None] * s.table[s.ids], reduce),
    )


def _sample(s: Sample, **out: Any) -> None:
    po.sampled_matmul(s.pooled, s.table, s.pattern, trans_b=True, **out)


def _sparse_linear(s: Sample) -> tuple[Tensor, ...]:
    layer = po.nn.SparseLinear(po.SparseMatrix.from_dense(_pruned(s)), bias=False)
    out = layer(s.x)
    (by_values,) = torch.autograd.grad(out, layer.values, _upstream(s), retain_graph=True)
    return out, by_values


def _upstream(s: Sample) -> Tensor:
    return s.numbers("upstream", s.total, HEIGHT)


def _plain_matrix(s: Sample) -> Tensor:
    return s.values.new_zeros(s.count, HEIGHT).index_put((s.rows, s.ids), s.values, accumulate=True)


def _sparse_product(s: Sample) -> Tensor:
    rows, cols = _pruned(s).nonzero().T
    right = po.SparseMatrix.coo(rows, cols, s.table[rows, cols], (HEIGHT, s.width))
    return (s.matrix @ right).to_dense()


def _pruned(s: Sample) -> Tensor:
    return s.numbers("weight", HEIGHT, s.width).relu()


# fmt: off
CASES = [
    *map(_product, ["sum", "mean", "max", "min"]),
    Case("matmul without values",
         lambda s: s.pattern @ s.table,
         lambda s: plain.pool(s, s.table[s.ids])),
    Case("matmul transposed",
         lambda s: s.matrix.T @ s.pooled,
         lambda s: plain.by_id(s, s.values[:, None] * s.pooled[s.rows])),
    Case("matmul with heads",
         lambda s: s.pattern.with_values(s.head_values) @ s.head_table,
         lambda s: plain.pool(s, s.head_values[..., None] * s.head_table[s.ids])),
    Case("matmul, accumulated",
         accumulated("pooled", lambda s, **out: po.matmul(s.pattern, s.table, **out)),
         added("pooled", lambda s: plain.pool(s, s.table[s.ids]))),
    Case("SparseMatrix.coo",
         lambda s: po.SparseMatrix.coo(s.ids, s.rows, None, (HEIGHT, s.count)) @ s.pooled,
         lambda s: plain.by_id(s, s.pooled[s.rows])),
    Case("sampled_matmul",
         lambda s: po.sampled_matmul(s.pooled, s.table, s.pattern, trans_b=True).values,
         lambda s: (s.pooled[s.rows] * s.table[s.ids]).sum(1)),
    Case("sampled_matmul, accumulated",
         accumulated("values", _sample),
         added("values", lambda s: (s.pooled[s.rows] * s.table[s.ids]).sum(1))),
    Case("sampled_add",
         lambda s: po.sampled_add(s.pooled, s.table, s.pattern).values,
         lambda s: s.pooled[s.rows] + s.table[s.ids]),
    Case("sparse_softmax",
         lambda s: po.sparse_softmax(s.pattern.with_values(s.head_values)).values,
         lambda s: plain.softmax(s, s.head_values)),
    Case("SparseMatrix @ SparseMatrix",
         _sparse_product,
         lambda s: _plain_matrix(s) @ (s.table * (_pruned(s) != 0))),
    Case("SparseMatrix.coalesce", lambda s: s.matrix.coalesce().to_dense(), _plain_matrix),
    Case("SparseMatrix.sum",
         lambda s: (s.matrix.sum(0), s.matrix.sum(1)),
         lambda s: (plain.by_id(s, s.values), plain.pool(s, s.values))),
    Case("SparseMatrix.masked",
         lambda s: s.matrix.masked(s.ids > 0) @ s.table,
         lambda s: plain.pool(s, (s.values * (s.ids > 0))[:, None] * s.table[s.ids])),
    Case("SparseMatrix.index_select",
         lambda s: s.matrix.index_select(0, s.rows[:50]) @ s.table,
         lambda s: (_plain_matrix(s) @ s.table)[s.rows[:50]]),
    Case("scatter",
         lambda s: po.scatter(s.x, s.ids, dim_size=HEIGHT),
         lambda s: plain.by_id(s, s.x)),
    Case("nn.SparseLinear",
         _sparse_linear,
         lambda s: (s.x @ _pruned(s).T, (_upstream(s).T @ s.x.detach())[_pruned(s) != 0])),
]
# fmt: on

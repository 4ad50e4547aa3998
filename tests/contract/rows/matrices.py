"""Sparse matrices and their products."""

import torch

import paddle_ops as ops
from paddle_ops import SparseMatrix
from tests import reference as ref
from tests.contract.case import BOTH, Row
from tests.contract.sample import ENTRY_CALLS, HEADS, OTHER_INPUTS, SIZE_ARGUMENTS

PRODUCT = {"flops": lambda total, width: 2 * total * width, "lowered": True}
HEAD_PRODUCT = {"flops": lambda total, width: 2 * total * HEADS * width, "lowered": True}

SIZED_BY_DATA = {"waits": True, "refuses": {"meta": "depends on the data"}}

OTHER_INPUTS["pruned"] = lambda s: SparseMatrix.coo(*s.kept_cells, None, (s.height, s.width)).to(
    s.device
)
SIZE_ARGUMENTS |= {"left_minor", "right_minor", "product_minor", "width"}


def _edge_calls(s):
    edges = torch.stack(s.coo.coordinates())
    return [[edges, 0, *s.coo.shape, loops, not loops, True] for loops in (False, True)]


def _head_operands():
    return torch.ones(5, HEADS, 9), torch.ones(2, HEADS, 9)


# Only the accelerated layers call these.
ENTRY_CALLS.update(
    sort_edges=_edge_calls,
    degree_weights=lambda _: [[torch.ones(1), torch.tensor([0, 2, 3]), torch.arange(3).int() % 2]],
    head_dots=lambda _: [list(_head_operands())],
    head_dots_gradients=lambda _: [[torch.ones(2, 5, HEADS), *_head_operands()]],
)


def dense_of(rows, cols, values, height, width):
    return ref.rows_to_dense(rows * width + cols, values, height * width).view(height, width)


def product_of_entries(values, kept, shuffled, ids, kept_cells, count, width):
    e, f = (ids[:, None] == kept_cells[0]).nonzero().T
    return dense_of(shuffled[e], kept_cells[1][f], values[e] * kept[f], count, width)


def over_column_sums(values, ids, height):
    return values / ref.rows_to_dense(ids, values, height)[ids]


def positive(m):
    return m.with_values(m.values.abs() + 1)


def rearranged(m):
    flipped = m.index_select(0, torch.arange(m.shape[0] - 1, -1, -1, device=m.device))
    masked = flipped.masked(flipped.coordinates()[1] > 1)
    return SparseMatrix.block_diag([masked.with_self_loops(0.0)])


# fmt: off
ROWS = [
    Row("matmul-operator",
        lambda table, csr, values: csr.with_values(values) @ table,
        lambda table, rows, ids, values, count: ref.spmm(rows, ids, values, count, table),
        **PRODUCT),
    Row("matmul-sparse_on_the_right",
        lambda table_t, csr: table_t @ csr.T,
        lambda table_t, rows, ids, count: ref.spmm(rows, ids, None, count, table_t.T).T,
        **PRODUCT),
    Row("matmul-transposed_mean",
        lambda pooled, coo, values, **out:
            ops.matmul(coo.with_values(values), pooled, trans_a=True, reduce="mean", **out),
        lambda pooled, shuffled, ids, values, height:
            ref.spmm(ids, shuffled, values, height, pooled, "mean"),
        rounds=True, **PRODUCT),
    Row("matmul-max_with_heads",
        lambda head_table, coo, head_values:
            ops.matmul(coo.with_values(head_values), head_table, reduce="max"),
        lambda head_table, shuffled, ids, head_values, count:
            ref.spmm(shuffled, ids, head_values, count, head_table, "max"),
        **HEAD_PRODUCT),
    Row("matmul-one_value_for_all_heads",
        lambda head_table, coo, values, **out:
            ops.matmul(coo.with_values(values), head_table, **out),
        lambda head_table, shuffled, ids, values, count:
            ref.spmm(shuffled, ids, values[:, None], count, head_table),
        **HEAD_PRODUCT),
    Row("matmul-two_sparse",
        lambda values, kept, coo, pruned:
            ops.matmul(coo.with_values(values), pruned.with_values(kept)).to_dense(),
        product_of_entries,
        lowered=True, **SIZED_BY_DATA),
    Row("matmul-dense",
        lambda x, table, **out: ops.matmul(x, table, trans_b=True, **out),
        lambda x, table: x @ table.T,
        flops=lambda total, width, height: 2 * total * width * height,
        lowered=True, library_on=BOTH),
    Row("sampled_matmul",
        lambda pooled, table_t, csr, **out: ops.sampled_matmul(pooled, table_t, csr, **out).values,
        lambda pooled, table_t, rows, ids: ref.sddmm(rows, ids, pooled, table_t.T),
        **PRODUCT),
    Row("sampled_matmul-transposed_with_heads",
        lambda head_table, head_pooled, coo:
            ops.sampled_matmul(head_table, head_pooled, coo.T, trans_b=True).values,
        lambda head_table, head_pooled, shuffled, ids:
            ref.sddmm(ids, shuffled, head_table, head_pooled),
        **HEAD_PRODUCT),
    Row("sampled_add",
        lambda pooled, table, coo: ops.sampled_add(pooled, table, coo).values,
        lambda pooled, table, shuffled, ids: ref.sampled_add(shuffled, ids, pooled, table)),
    Row("sparse_softmax",
        lambda x, coo: ops.sparse_softmax(coo.with_values(x), dim=0).values,
        lambda x, ids, height: ref.sparse_softmax(ids, x, height),
        rounds=True),
    Row("SparseMatrix-csc",
        lambda values, offsets, ids, count, height:
            SparseMatrix.csc(offsets, ids, values, (height, count)).to_dense(),
        lambda values, rows, ids, count, height:
            ref.rows_to_dense(ids * count + rows, values, height * count).view(height, count),
        waits=True),
    Row("SparseMatrix-coo",
        lambda table, shuffled, ids, count, height:
            SparseMatrix.coo(shuffled, ids, None, (count, height)) @ table,
        lambda table, shuffled, ids, count: ref.spmm(shuffled, ids, None, count, table),
        waits=True, **PRODUCT),
    Row("SparseMatrix-from_dense",
        lambda table: SparseMatrix.from_dense(table).values,
        lambda table: table[table != 0],
        waits=True,
        refuses={"meta": "nonzero", "vmap": "nonzero"}),
    Row("SparseMatrix-sum",
        lambda x, coo: coo.with_values(x).sum(0),
        lambda x, ids, height: ref.rows_to_dense(ids, x, height)),
    Row("SparseMatrix-normalized",
        lambda values, coo: positive(coo.with_values(values)).normalized("columns").values,
        lambda values, ids, height: over_column_sums(values.abs() + 1, ids, height),
        rounds=True),
    Row("SparseMatrix-add",
        lambda values, coo: (coo.with_values(values) * 2 + coo).to_dense(),
        lambda values, shuffled, ids, count, height:
            dense_of(shuffled, ids, 2 * values + 1, count, height),
        **SIZED_BY_DATA),
    Row("SparseMatrix-rearranged",
        lambda values, coo: rearranged(coo.with_values(values)).to_dense(),
        lambda values, shuffled, ids, count, height:
            dense_of(shuffled, ids, values.where(ids > 1, 0), count, height).flip(0),
        flops=lambda total: 2 * total, **SIZED_BY_DATA),
    Row("scatter",
        lambda x, ids, height: ops.scatter(x, ids, dim_size=height, reduce="max"),
        lambda x, ids, height: ref.spmm(ids, torch.arange(len(x)), None, height, x, "max"),
        flops=lambda total, width: 2 * total * width),
]

# fmt: on

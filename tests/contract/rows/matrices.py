"""Sparse matrices and their products."""

import paddle_ops as ops
from paddle_ops import SparseMatrix
from tests import reference as ref
from tests.contract.case import BOTH, Row
from tests.contract.sample import HEADS

PRODUCT = {"flops": lambda total, width: 2 * total * width, "lowered": True}
HEAD_PRODUCT = {"flops": lambda total, width: 2 * total * HEADS * width, "lowered": True}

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
]

# fmt: on

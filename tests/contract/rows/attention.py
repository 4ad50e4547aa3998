"""Attention and messages along the entries of a pattern."""

import torch

import paddle_ops as ops
from paddle_ops.segments.plans import as_stored
from tests.contract.case import Row
from tests.contract.sample import ENTRY_CALLS, HARMLESS_INTEGERS, HEADS, OPERAND_SHAPES
from tests.sparse import attention_reference as ref

VALUE_WIDTH = 3

OPERAND_SHAPES |= {
    "attended": lambda s: (s.height, HEADS, VALUE_WIDTH),
    "target_scores": lambda s: (s.count, HEADS),
    "source_scores": lambda s: (s.height, HEADS),
    "head_weight": lambda s: (HEADS, s.width),
}
HARMLESS_INTEGERS.add("seed")


def _with_dropout(s):
    operands = s["target_scores"], s["source_scores"], s["attended"], None, None
    return [[*operands, True, 0.2, torch.tensor([7]), 0.5, *as_stored(s.coo.pattern)]]


ENTRY_CALLS["attention"] = _with_dropout

# fmt: off
ROWS = [
    Row("sparse_attention",
        lambda head_pooled, head_table, attended, head_values, coo:
            ops.sparse_attention(head_pooled, head_table, attended, coo, bias=head_values),
        lambda head_pooled, head_table, attended, head_values, shuffled, ids:
            ref.dot(shuffled, ids, head_pooled, head_table, attended, bias=head_values),
        flops=lambda total, width: 2 * total * HEADS * (width + VALUE_WIDTH),
        lowered=True, rounds=True),
    Row("additive_attention",
        lambda target_scores, source_scores, head_table, csr:
            ops.additive_attention(target_scores, source_scores, head_table, csr),
        lambda target_scores, source_scores, head_table, rows, ids:
            ref.additive(rows, ids, target_scores, source_scores, head_table),
        flops=lambda total, width: 2 * total * HEADS * width,
        rounds=True),
    Row("additive_attention-transposed_with_weight",
        lambda head_table, head_pooled, head_weight, coo:
            ops.additive_attention(head_table, head_pooled, head_pooled, coo.T, weight=head_weight),
        lambda head_table, head_pooled, head_weight, shuffled, ids:
            ref.additive(ids, shuffled, head_table, head_pooled, head_pooled, head_weight),
        flops=lambda total, width: 4 * total * HEADS * width,
        rounds=True),
    Row("aggregate",
        lambda table, x, coo: ops.aggregate(coo, table, x, activation="relu"),
        lambda table, x, shuffled, ids, count:
            ref.aggregate(shuffled, ids, count, table, x, activation="relu")),
    Row("aggregate-largest_product",
        lambda table, x, csr: ops.aggregate(csr, table, x, combine="mul", reduce="max"),
        lambda table, x, rows, ids, count:
            ref.aggregate(rows, ids, count, table, x, combine="mul", reduce="max")),
]
# fmt: on

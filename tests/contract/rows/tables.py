"""Embedding bags and row-sparse gradients."""

from torch.func import functional_call

import paddle_ops as ops
from paddle_ops import SelectedRows, nn
from paddle_ops.rows.update import Options, Terms
from tests import reference as ref
from tests.contract.case import Row
from tests.contract.sample import ENTRY_CALLS, OTHER_INPUTS

BAG = {"flops": lambda total, width: 2 * total * width}
SPARSE_BAG = BAG | {
    "waits": True,
    "refuses": {
        **dict.fromkeys(["compile", "meta", "batched gradients"], "sparse gradient depends"),
        "gradgradcheck": "Sparse output is not supported at gradcheck",
    },
}

# fmt: off
ROWS = [
    Row("embedding_bag",
        lambda table, ids, offsets, values: ops.embedding_bag(
            ids, table, offsets[:-1], mode="sum", per_sample_weights=values, padding_idx=0),
        lambda table, ids, rows, values, count:
            ref.spmm(rows[ids != 0], ids[ids != 0], values[ids != 0], count, table),
        **BAG),
    Row("embedding_bag-max",
        lambda table, ids, offsets:
            ops.embedding_bag(ids, table, offsets[:-1], mode="max", padding_idx=0),
        lambda table, ids, rows, count:
            ref.spmm(rows[ids != 0], ids[ids != 0], None, count, table, "max"),
        **BAG),
    Row("embedding_bag-sparse",
        lambda table, ids, offsets: ops.embedding_bag(
            ids, table, offsets, mode="max", sparse=True, include_last_offset=True),
        lambda table, ids, rows, count: ref.spmm(rows, ids, None, count, table, "max"),
        **SPARSE_BAG),
    Row("SelectedRows-merge",
        lambda x, ids, height: SelectedRows(ids, x, height).merge("mean").values,
        lambda x, ids: ref.merge(ids, x, "mean")[1],
        rounds=True, waits=True,
        refuses={"meta": "depends on the data", "vmap over indices": "depends on the data"}),
    Row("SelectedRows-arithmetic",
        lambda x, ids, height, table:
            SelectedRows(ids, x, height) * 0.5 + SelectedRows(ids.flip(0), x, height) + table,
        lambda x, ids, height, table:
            ref.rows_to_dense(ids, x / 2 + x.flip(0), height) + table,
        refuses={"mixed precision": "has dtype"}),
    Row("EmbeddingBag",
        lambda bag_layer, table, ids, offsets:
            functional_call(bag_layer, {"weight": table}, (ids, offsets[:-1])),
        lambda table, ids, rows, count: ref.spmm(rows, ids, None, count, table, "mean"),
        rounds=True, **BAG),
    Row("EmbeddingBagCollection",
        lambda collection_layer, table, ids, offsets, values: functional_call(
            collection_layer, {collection_layer.places[0][0]: table}, (ids, offsets, values)),
        lambda table, ids, rows, values, count: ref.spmm(rows, ids, values, count, table),
        **SPARSE_BAG),
]
# fmt: on


def _steps(s, *rule):
    """With rows, a dense gradient, weighted bags, means, and maxima."""
    bags = [s["pooled"], s["ids"].int(), s["offsets"]]
    winners = s["offsets"][:-1, None].int().repeat(1, s.width)
    forms = [
        Terms(s["x"], s["ids"]),
        Terms(s["table"]),
        Terms(*bags, weights=s["values"]),
        Terms(*bags, averages=True),
        Terms(*bags, winners=winners),
    ]
    return [[s["table"], *terms, *Options(0.5, 0.01, False, 7), 0.1, *rule] for terms in forms]


OTHER_INPUTS.update(collection_layer=lambda s: nn.EmbeddingBagCollection([s.height], s.width))
ENTRY_CALLS.update(
    sgd_step=lambda s: _steps(s, s["table"].abs(), 0.9, 0.1, True),
    adagrad_step=lambda s: [
        _steps(s, s["table"].abs(), 1e-8, False)[0],
        _steps(s, s["per_id"].abs(), 1e-8, True)[2],
    ],
    rmsprop_step=lambda s: _steps(
        s, s["table"].abs(), s["table"], s["table"], 0.9, 0.5, 1e-8, True
    )[:1],
    adam_step=lambda s: _steps(s, s["table"], s["table"].abs(), 0.9, 0.99, 1e-8, 3.0, True)[:1],
    feature_pattern=lambda s: [[s["ids"][:10].view(5, 2), None, [0, 0, 7, 1, 2, 7], 2, 9, True]],
    prefer_huge_pages=lambda s: [[s["values"]]],
)

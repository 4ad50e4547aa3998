"""Layers that hold a sparse matrix."""

from torch.func import functional_call

from paddle_ops import SparseMatrix, matmul, nn
from paddle_ops.segments.plans import transpose_of
from tests import reference as ref
from tests.contract.case import Row
from tests.contract.sample import ENTRY_CALLS, OTHER_INPUTS, Sample

OTHER_INPUTS["matrix_layer"] = lambda s: nn.SparseParameter(s.linear_layer.weight)


def _reconcile_calls(s):
    """With buffers that equal their copy, and with those of another pattern."""
    layer = s.linear_layer
    rows, columns = s.kept_cells
    other = nn.SparseLinear(SparseMatrix.coo(rows.flip(0), columns, None, layer.matrix_shape))
    copy = [*layer.pattern_buffers()[:3], layer.checksum.new_tensor([layer.checksum, 0, 0])]
    kept = [*copy, transpose_of(layer.weight.pattern)]
    return [
        [*(x.clone() for x in (*given.pattern_buffers()[:4], *kept)), s.width, False]
        for given in (layer, other)
    ]


def _tiled_calls(forward):
    s = Sample(sizes=(130,))
    pattern = s.linear_layer.weight.pattern
    if forward:
        return [[s["kept"], s["x"], s["per_id"], *pattern]]
    grad = s.floats("grad", (s.total, s.height))
    return [[grad, values, s["x"], *pattern] for values in (s["kept"], None)]


ENTRY_CALLS["reconcile_pattern"] = _reconcile_calls
ENTRY_CALLS["sparse_linear"] = lambda _: _tiled_calls(forward=True)
ENTRY_CALLS["tiled_linear_gradients"] = lambda _: _tiled_calls(forward=False)

# fmt: off
ROWS = [
    Row("SparseLinear",
        lambda linear_layer, x, kept, per_id:
            functional_call(linear_layer, {"values": kept, "bias": per_id}, (x,)),
        lambda x, kept, per_id, kept_cells, height:
            ref.spmm(*kept_cells, kept, height, x.T).T + per_id,
        flops=lambda kept_cells, total: 2 * len(kept_cells[0]) * total,
        lowered=True),
    Row("SparseParameter",
        lambda matrix_layer, x, kept:
            matmul(x, functional_call(matrix_layer, {"values": kept}, ()), trans_b=True),
        lambda x, kept, kept_cells, height: ref.spmm(*kept_cells, kept, height, x.T).T,
        flops=lambda kept_cells, total: 2 * len(kept_cells[0]) * total,
        lowered=True),
]
# fmt: on

"""Layers that hold a sparse matrix."""

from torch.func import functional_call

from tests import reference as ref
from tests.contract.case import Row

# fmt: off
ROWS = [
    Row("SparseLinear",
        lambda linear_layer, x, kept, per_id:
            functional_call(linear_layer, {"values": kept, "bias": per_id}, (x,)),
        lambda x, kept, per_id, kept_cells, height:
            ref.spmm(*kept_cells, kept, height, x.T).T + per_id,
        flops=lambda kept_cells, total: 2 * len(kept_cells[0]) * total,
        lowered=True),
]
# fmt: on

"""vmap makes one larger call, rather than one for each sample."""

import pytest
import torch
from torch.func import vmap

from paddle_ops import sequence_pool
from tests.contract.case import Case
from tests.contract.table import BY_NAME
from tests.counting import entries_of

pytestmark = pytest.mark.wiring

FOLDED = [
    "AddPositionEncoding",
    "context_projection",
    "matmul-operator",
    "row_conv",
    "sampled_matmul",
    "sequence_pool-max",
    "sequence_pool-sqrt",
    "sequence_reverse",
    "sequence_softmax",
]


def entries_for(function, x, samples):
    batch = torch.stack([x] * samples).requires_grad_()
    return entries_of(lambda: vmap(function)(batch).sum().backward())


@pytest.mark.parametrize("name", FOLDED)
def test_calls_do_not_grow_with_the_batch(name):
    case = Case(BY_NAME[name])
    case.results()  # Builds any transpose.
    few, many = (entries_for(case, case.operands[0], samples) for samples in (2, 5))
    assert few and few == many


def test_pooling_a_batch_of_batches_is_one_call_each_way():
    offsets = torch.tensor([0, 6, 16])
    counts = entries_for(lambda x: sequence_pool(x, offsets), torch.randn(16, 64), 3000)
    assert counts == {"segment_reduce": 1, "segment_expand": 1}

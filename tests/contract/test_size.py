"""Operands beyond 2^31 elements, the real limits, and memory over a long run."""

import ctypes
import gc
import platform

import pytest
import torch

import paddle_ops as ops
from examples.measure import peak_bytes
from paddle_ops import SelectedRows, SparseMatrix
from tests.contract.case import Case
from tests.contract.table import ROWS, each_row
from tests.support import DEVICES, exact, fill_new_memory

HEIGHT, WIDTH = 8_388_609, 256  # The last row starts at element 2^31.


@pytest.fixture(scope="module", params=DEVICES)
def huge(request):
    """Left unfilled, so that only the pages in use take memory."""
    with pytest.MonkeyPatch.context() as patch, fill_new_memory(False):
        patch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
        return torch.empty(HEIGHT, WIDTH, device=request.param)


def test_the_last_row_of_a_huge_operand(huge):
    row = huge[-1:].copy_(exact(1, WIDTH)).clone()
    last = torch.tensor([HEIGHT - 1], device=huge.device)
    matrix = SparseMatrix.coo(last * 0, last, row.new_full((1,), 2.0), (1, HEIGHT))
    assert torch.equal(matrix @ huge, 2 * row)
    assert torch.equal(ops.matmul(matrix, huge, reduce="max"), 2 * row)
    assert torch.equal(ops.embedding_bag(last[None], huge), row)
    assert ops.sampled_matmul(row, huge, matrix, trans_b=True).values == row.square().sum()
    assert torch.equal(ops.sampled_add(row, huge, matrix).values, 2 * row)
    assert torch.equal(ops.sequence_pool(huge[None], reduce="last"), row)
    assert torch.equal(SelectedRows(last, row, HEIGHT).add_to_(huge)[-1:], 2 * row)


@each_row()
def test_rows_more_than_2_to_the_31_elements_apart(row, huge):
    case = Case(row, device=huge.device.type, dtype=torch.float32, exact=True)
    expected = case.expected()
    for name, x in zip(case.operand_names, case.operands):
        if x.dim() == 2:
            stride = -(-(2**31) // (len(x) - 1))
            case.inputs[name] = huge.as_strided(x.shape, (stride, 1)).copy_(x)
            case.assert_matches(case.results(), expected)
            case.inputs[name] = x


def test_limits_are_refused_before_any_work():
    ids, too_many = torch.tensor([0]), 2**31
    endless = ids.expand(2**40)
    for attempt in (
        lambda: SparseMatrix.csr([0, 1], ids, None, (1, too_many)),
        lambda: SparseMatrix.coo(ids, ids, None, (too_many, 1)),
        lambda: SparseMatrix.coo(endless, endless, None, (1, 1)),
        lambda: ops.embedding_bag(ids[None], torch.ones(1, 1).expand(too_many, 1)),
        lambda: ops.embedding_bag(endless, torch.ones(1, 1), ids),
        lambda: SelectedRows(endless, torch.ones(1).expand(len(endless)), 1).merge(),
        lambda: ops.sequence_pool(torch.empty(1, too_many, 0)),
    ):
        with pytest.raises(ValueError, match=f"limit.* {too_many - 1}"):
            attempt()


def test_a_softmax_over_columns_takes_memory_for_the_entries_alone(device):
    rows, columns = torch.tensor([[0, 1, 1], [5, 5, 2 * 10**8 - 1]], device=device)
    matrix = SparseMatrix.coo(rows, columns, torch.zeros(3, device=device), (2, 2 * 10**8))
    assert peak_bytes(lambda: ops.sparse_softmax(matrix, dim=0), device) < 2**20
    assert ops.sparse_softmax(matrix, dim=0).values.tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize(("kind", "values"), [("rows", [1, 0.5, 0.5]), ("columns", [0.5, 0.5, 1])])
def test_normalizing_takes_memory_for_the_entries_alone(kind, values, device):
    rows, columns = torch.tensor([[0, 1, 1], [5, 5, 2 * 10**8 - 1]], device=device)
    matrix = SparseMatrix.coo(rows, columns, torch.ones(3, device=device), (2, 2 * 10**8))
    assert peak_bytes(lambda: matrix.normalized(kind), device) < 2**20
    assert matrix.normalized(kind).values.tolist() == values


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def bytes_in_use(device):
    """Unlike the resident size, this does not depend on what earlier tests left to reuse."""
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counters = mallinfo().counters
    return counters[4] + counters[7]  # hblkhd and uordblks: mapped blocks and the heap.


@pytest.mark.wiring
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's counters")
def test_memory_stays_flat_over_1000_steps(device):
    """Every step has a new batch and pattern. One leaked tensor of a row would pass the limit."""

    def train(steps):
        for step in steps:
            sizes = (4000 + step, 0, 1100, *[1] * (step % 7))
            case = Case(ROWS[step % len(ROWS)], sizes=sizes, device=device, seed=step)
            case.results()

    train(range(2 * len(ROWS)))
    before = bytes_in_use(device)
    train(range(1000))
    assert bytes_in_use(device) - before < 256 * 1024

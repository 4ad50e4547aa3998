"""Where the CUDA loops change step: groups of chunks, and searches past empty segments."""

import pytest
import torch

import paddle_ops as ops
from tests.support import EMULATED, assert_near, assert_rounded_once, exact, offsets_of

CHUNK = 128  # On CUDA.
GROUP = 128 * CHUNK  # The entries behind kSlotGroup slots.
# Long enough on average for the groups to get a launch of their own. Empty sequences prevent it.
LENGTHS = [CHUNK + GROUP + 1, 3 * GROUP + 77, CHUNK + 2 * GROUP]
EMPTY = [0] * 4


@pytest.mark.parametrize("empty", [[], EMPTY], ids=["folded", "unfolded"])
@pytest.mark.parametrize("width", [1, 8, 9])
def test_sums_and_maxima_over_several_groups(width, empty, device):
    x = exact(sum(LENGTHS), width)
    x[LENGTHS[0] - 1] = 3  # Alone in its group.
    for row in (GROUP + 300, GROUP + 300 + 3 * CHUNK, 2 * GROUP + 500):
        x[LENGTHS[0] + row] = 4
    leaf, offsets = x.to(device).detach().requires_grad_(), offsets_of(LENGTHS + empty, device)
    parts = x.double().split(LENGTHS)
    sums = ops.sequence_pool(leaf, offsets)[:3]
    assert_rounded_once(sums, torch.stack([part.sum(0) for part in parts]))

    maxima = ops.sequence_pool(leaf, offsets, reduce="max")[:3]
    assert_rounded_once(maxima, torch.stack([part.amax(0) for part in parts]))
    first_winners = [torch.zeros_like(p).scatter_(0, p.argmax(0, keepdim=True), 1) for p in parts]
    assert_rounded_once(*torch.autograd.grad(maxima.sum(), leaf), torch.cat(first_winners))


@pytest.mark.skipif(not (EMULATED or torch.cuda.is_available()), reason="needs the CUDA kernels")
@pytest.mark.parametrize("width", [1, 8])
def test_folding_groups_ahead_changes_no_bit(width):
    device = "cpu" if EMULATED else "cuda"
    x = torch.randn(sum(LENGTHS), width, device=device)
    folded = ops.sequence_pool(x, offsets_of(LENGTHS, device))
    assert torch.equal(folded, ops.sequence_pool(x, offsets_of(LENGTHS + EMPTY, device))[:3])


@pytest.mark.parametrize("width", [1, 3, 8, 33])
def test_softmax_of_more_chunks_than_lanes(width, device):
    lengths = [5, CHUNK, CHUNK + 1, 3 * CHUNK, 35 * CHUNK + 3]
    x = 3 * torch.randn(sum(lengths), width, dtype=torch.float64)
    x[-20 * CHUNK : -2 * CHUNK] = -torch.inf
    x[-1] = x[-lengths[-1] : -lengths[-1] + 8] = 9
    leaf, reference = x.to(device).detach().requires_grad_(), x.clone().requires_grad_()
    actual = ops.sequence_softmax(leaf, offsets_of(lengths, device))
    expected = torch.cat([part.softmax(0) for part in reference.split(lengths)])
    assert_near(actual, expected)
    assert (actual[-lengths[-1] : -lengths[-1] + 8] == actual[-1]).all()
    gradient = torch.randn_like(x)
    assert_near(
        *torch.autograd.grad(actual, leaf, gradient.to(device)),
        *torch.autograd.grad(expected, reference, gradient),
    )


@pytest.mark.parametrize("width", [4, 8, 16, 40])
def test_sampled_products_between_runs_of_empty_rows(width, device):
    lengths = [n for gap in (70, *range(20), 600) for n in (*[0] * gap, 1 + gap % 5)] + [0] * 9
    rows = torch.repeat_interleave(torch.tensor(lengths))
    columns = torch.randint(7, rows.shape)
    a, b = exact(len(lengths), width), exact(7, width)
    a[torch.tensor(lengths) == 0] = torch.nan
    pattern = ops.SparseMatrix.csr(offsets_of(lengths), columns, None, (len(a), 7)).to(device)
    actual = ops.sampled_matmul(a.to(device), b.to(device), pattern, trans_b=True)
    assert_rounded_once(actual.values, (a[rows].double() * b[columns]).sum(1))

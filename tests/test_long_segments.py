"""Where the CUDA loops change step: parts, groups of parts, and searches past empty segments."""

import pytest
import torch

import paddle_ops as ops
from tests.support import EMULATED, assert_near, assert_rounded_once, exact, offsets_of

CHUNK = 128  # On CUDA.
GROUP = 32 * CHUNK  # The entries behind the smallest group of parts.
LENGTHS = [CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + 1, GROUP + CHUNK, GROUP + CHUNK + 1, 3 * GROUP]
# Lanes across entries, unpacked rows, shared lookups, and the same with lanes to spare.
WIDTHS = [1, 8, 9, 32, 136]


def assert_pools(x, lengths, device):
    leaf, offsets = x.to(device).detach().requires_grad_(), offsets_of(lengths, device)
    parts = x.double().split(lengths)
    sums = ops.sequence_pool(leaf, offsets)
    assert_rounded_once(sums, torch.stack([part.sum(0) for part in parts]))

    maxima = ops.sequence_pool(leaf, offsets, reduce="max")
    assert_rounded_once(maxima, torch.stack([part.amax(0) for part in parts]))
    first_winners = [torch.zeros_like(p).scatter_(0, p.argmax(0, keepdim=True), 1) for p in parts]
    assert_rounded_once(*torch.autograd.grad(maxima.sum(), leaf), torch.cat(first_winners))


@pytest.mark.parametrize("width", WIDTHS)
def test_sums_and_maxima_over_several_groups(width, device):
    x = exact(sum(LENGTHS), width)
    sequences = x.split(LENGTHS)
    sequences[3].fill_(-torch.inf)
    sequences[-2][-1] = 3  # Its part is alone in its group.
    sequences[-1][[GROUP + 300, GROUP + 300 + 3 * CHUNK, 2 * GROUP + 500]] = 4
    assert_pools(x, LENGTHS, device)


def test_a_segment_long_enough_for_larger_groups(device):
    lengths = [3, 2100 * CHUNK + 5]
    x = exact(sum(lengths), 2)
    x[-1, 0] = 3
    assert_pools(x, lengths, device)


@pytest.mark.skipif(not (EMULATED or torch.cuda.is_available()), reason="needs the CUDA kernels")
@pytest.mark.parametrize("width", [1, 32])
@pytest.mark.parametrize("shift", [1, CHUNK - 1])
def test_a_sum_has_the_same_bits_anywhere_in_a_batch(shift, width):
    device = "cpu" if EMULATED else "cuda"
    x = torch.randn(shift + sum(LENGTHS), width, device=device)
    alone = ops.sequence_pool(x[shift:].clone(), offsets_of(LENGTHS, device))
    assert torch.equal(alone, ops.sequence_pool(x, offsets_of([0, shift, *LENGTHS], device))[2:])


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


def test_sampled_products_of_several_tiles_to_a_warp(device):
    lengths = torch.randint(3, (300_000,))
    lengths[1000:1100], lengths[5000] = 0, 700
    rows = torch.repeat_interleave(lengths)
    columns = torch.randint(7, rows.shape)
    a, b = exact(len(lengths), 1), exact(7, 1)
    pattern = ops.SparseMatrix.coo(rows, columns, None, (len(a), 7)).to(device)
    actual = ops.sampled_matmul(a.to(device), b.to(device), pattern, trans_b=True)
    assert_rounded_once(actual.values, (a[rows].double() * b[columns]).sum(1))

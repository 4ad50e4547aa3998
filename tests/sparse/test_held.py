"""The entry that reconciles a module's pattern buffers with our copy of them."""

import pytest
import torch

from paddle_ops import SparseMatrix, nn
from paddle_ops._core.library import entry
from paddle_ops.segments.plans import transpose_of
from tests.support import EMULATED

reconcile = entry("reconcile_pattern")


def buffers_of(nnz, shape, is_sorted, device):
    rows, columns = (torch.randint(size, (nnz,)) for size in shape)
    columns[: nnz // 3] = 0  # One long column.
    matrix = SparseMatrix.coo(rows, columns, None, shape)
    if is_sorted:
        matrix = SparseMatrix.csr(*matrix.pattern[:2], None, shape)
    return nn.SparseParameter(matrix).to(device).pattern_buffers()


def copy_of(buffers):
    state = torch.nn.functional.pad(buffers.checksum[None], (0, 2))
    return [*(x.clone() for x in buffers[:3]), state, transpose_of(buffers.unchecked())]


def assert_equal(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


def averaged(buffers, decay, steps, other=None):
    other, now = other or buffers, [x.clone() for x in buffers[:4]]
    for _ in range(steps):
        for x, source in zip(now, other):
            x.copy_(x * decay + source * (1 - decay))
    return now


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("nnz", "shape"), [(0, (3, 2)), (9, (5, 7)), (2000, (300, 170))])
def test_the_copy_and_its_transpose_follow_a_whole_pattern(nnz, shape, is_sorted, device):
    old, new = (buffers_of(nnz, shape, is_sorted, device) for _ in range(2))
    copy = copy_of(old)
    for given in (old, new, new, old):
        reconcile(*given[:4], *copy, given.minor)
        assert_equal(copy, copy_of(given))


def test_a_transpose_that_was_left_out_of_a_change_follows_later(device):
    old, new = (buffers_of(700, (30, 40), False, device) for _ in range(2))
    copy = copy_of(old)
    reconcile(*new[:4], *copy[:4], None, new.minor)
    reconcile(*new[:4], *copy, new.minor)
    assert_equal(copy, copy_of(new))


@pytest.mark.parametrize("decay", [0.9, 0.996, 0.9999, 0.99998])
def test_truncated_numbers_are_restored(decay, device):
    buffers = buffers_of(3000, (50, 100_000), False, device)
    copy, given = copy_of(buffers), averaged(buffers, decay, 50)
    assert not torch.equal(given[1], buffers.indices)
    reconcile(*given, *copy, buffers.minor)
    assert_equal(given, buffers[:4])
    assert_equal(copy, copy_of(buffers))


@pytest.mark.parametrize("decay", [0.5, 0.99, 0.9999])
def test_an_average_of_two_patterns_changes_nothing(decay, device):
    for _ in range(5):
        old, new = (buffers_of(600, (200, 300), True, device) for _ in range(2))
        copy, given = copy_of(old), averaged(old, decay, 1, new)
        reconcile(*given, *copy, old.minor, False)
        assert_equal(given, averaged(old, decay, 1, new))
        assert_equal(copy, copy_of(old))


def test_a_bad_index_is_not_taken_even_with_its_checksum(device):
    old = buffers_of(9, (5, 7), True, device)
    copy, given = copy_of(old), [x.clone() for x in old[:4]]
    given[1][:2] += torch.tensor([100, -100], dtype=torch.int32, device=device)
    reconcile(*given, *copy, old.minor, False)
    assert_equal(copy, copy_of(old))


def test_a_transpose_may_not_overlap_the_copy():
    buffers = buffers_of(9, (5, 7), True, "cpu")
    offsets, indices, order, state, transpose = copy_of(buffers)
    with pytest.raises(ValueError, match="overlaps"):
        reconcile(*buffers[:4], offsets, transpose[: len(indices)], order, state, transpose, 7)


@pytest.mark.skipif(not EMULATED, reason="counts launches on the emulator")
def test_it_takes_one_launch_and_asserts_on_damage():
    from tools.cuda_on_cpu import launch_counts

    old, new = (buffers_of(700, (30, 40), False, "cpu") for _ in range(2))
    copy, before = copy_of(old), launch_counts()
    for given in (old, new):
        reconcile(*given[:4], *copy, 40)
    assert (launch_counts() - before).total() == 2
    with pytest.raises(RuntimeError, match="does not match its checksum"):
        reconcile(*new[:3], old.checksum, *copy_of(old), 40)

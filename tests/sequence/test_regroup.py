"""Concat, slice and select, and unpadding by a mask."""

from functools import partial

import pytest
import torch

from paddle_ops import sequence_concat, sequence_select, sequence_slice, sequence_unpad
from tests.support import exact, offsets_of

pytestmark = pytest.mark.wiring


def as_lists(x, offsets):
    assert offsets.device == x.device and offsets.dtype == torch.int64 and offsets[0] == 0
    return [s.tolist() for s in x.split(offsets.diff().tolist())]


def test_concat(device):
    packed = torch.tensor([[1], [2], [3]], device=device), offsets_of([2, 0, 1]).int()
    dense = torch.tensor([[[10]], [[20]], [[30]]], device=device)
    jagged = torch.nested.nested_tensor_from_jagged(-packed[0], offsets_of([0, 0, 3], device))
    x, offsets = sequence_concat([packed, dense, jagged])
    assert as_lists(x[:, 0], offsets) == [[1, 2, 10], [20], [3, 30, -1, -2, -3]]


def test_slice(device):
    x = torch.arange(9, device=device)
    for place in {device, "cpu"}:
        start, length = torch.tensor([[1, 0, 5], [2, 0, 0]], dtype=torch.int32, device=place)
        cut = partial(sequence_slice, x, offsets_of([4, 0, 5], place))
        assert as_lists(*cut(start, length)) == [[1, 2], [], []]
        assert as_lists(*cut(0, length, total=2)) == [[0, 1], [], []]
    x, offsets = sequence_slice(x.view(3, 3, 1), None, 1, 2)
    assert as_lists(x[:, 0], offsets) == [[1, 2], [4, 5], [7, 8]]


def test_select(device):
    x = torch.tensor([5, 0, 7, 0, 0, 9], device=device)
    for place in {device, "cpu"}:
        select = partial(sequence_select, x, offsets_of([3, 0, 2, 1], place), (x != 0).to(place))
        assert as_lists(*select()) == as_lists(*select(total=3)) == [[5, 7], [], [], [9]]
    rows, offsets = sequence_select(x.view(2, 3, 1), None, x.view(2, 3) > 5)
    assert as_lists(rows[:, 0], offsets) == [[7], [9]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_a_mask_may_pad_on_either_side(dtype, device):
    ids = torch.tensor([[0, 0, 1], [2, 3, 0], [0, 0, 0], [4, 0, 5]], device=device)
    for place in {device, "cpu"}:
        mask = (ids > 0).to(place, dtype)
        assert as_lists(*sequence_unpad(ids, mask=mask)) == [[1], [2, 3], [], [4, 5]]


def test_slices_stand_in_for_a_narrowed_jagged_batch_and_have_gradients(device):
    padded = exact(2, 4, 3, device=device).requires_grad_()
    start, length = torch.tensor([[1, 0], [2, 4]], device=device)
    narrowed = torch.nested.narrow(padded.detach(), 1, start, length, layout=torch.jagged)
    with pytest.raises(ValueError, match="use sequence_slice"):
        sequence_slice(narrowed, None, 0, 1)
    x, _ = sequence_slice(padded, None, start, length)
    x.sum().backward()
    assert torch.equal(x, torch.cat(narrowed.unbind()))
    assert padded.grad[..., 0].tolist() == [[0, 1, 1, 0], [1, 1, 1, 1]]


def test_bad_values_are_named(device):
    x, offsets = exact(5, device=device), offsets_of([3, 2], device)
    tensor = partial(torch.tensor, device=device)
    for call, match in [
        (lambda: sequence_slice(x, offsets, tensor([0, 3]), tensor([1, 0])), r"start\[1\] is 3"),
        (lambda: sequence_slice(x, offsets, tensor([-1, 0]), tensor([1, 0])), r"start\[0\] is -1"),
        (lambda: sequence_slice(x, offsets, 1, tensor([2, 2])), r"length\[1\] is 2"),
        (lambda: sequence_select(x, tensor([0, -1, 5]), x > 0), r"offsets\[1\] is -1"),
        (lambda: sequence_unpad(x[None, :2], mask=tensor([[1, 2]])), r"mask\[0, 1\] is 2"),
    ]:
        with pytest.raises(ValueError, match=match):
            call()


def test_bad_arguments():
    x, offsets = exact(4, 2), offsets_of([3, 1])
    for call, error, match in [
        (lambda: sequence_concat([]), TypeError, "one or more"),
        (
            lambda: sequence_concat([(x, offsets), (x.long(), offsets)]),
            TypeError,
            r"\[1\] has dtype",
        ),
        (
            lambda: sequence_concat([(x, offsets), (x[:, :1], offsets)]),
            ValueError,
            r"\[1\] has shape",
        ),
        (lambda: sequence_concat([(x, offsets), (x, offsets[::2])]), ValueError, r"expected \[3\]"),
        (lambda: sequence_select(x, offsets, torch.ones(4).long()), TypeError, "keep has dtype"),
        (lambda: sequence_select(x, offsets, x > 0), ValueError, r"keep has shape \[4, 2\]"),
        (lambda: sequence_slice(x, offsets, -1, 1), ValueError, "start is -1"),
        (lambda: sequence_unpad(x), TypeError, "either lengths or mask"),
        (lambda: sequence_unpad(x, offsets, mask=x > 0), TypeError, "not both"),
        (lambda: sequence_unpad(x, mask=x), TypeError, "mask has dtype torch.float32"),
    ]:
        with pytest.raises(error, match=match):
            call()

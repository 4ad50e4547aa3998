"""Conversions between offsets, lengths, masks, ids and positions."""

import pytest
import torch

import paddle_ops as ops
from tests.support import offsets_of


@pytest.mark.parametrize("lengths", [[], [0], [0, 300, 0, 0, 1, 2, 0], [1] * 5], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_round_trips(lengths, dtype, device):
    offsets = offsets_of(lengths, device)
    ids, positions = ops.offsets_to_ids(offsets.to(dtype)), ops.offsets_to_positions(offsets)
    assert ids.tolist() == [i for i, n in enumerate(lengths) for _ in range(n)]
    assert positions.tolist() == [t for n in lengths for t in range(n)]
    assert torch.equal(ops.offsets_to_ids(offsets, total=sum(lengths)), ids)
    for leading in ((), (None,)):
        given = ids.to(dtype)[leading]
        assert torch.equal(ops.ids_to_offsets(given, count=len(lengths)), offsets)
        count = int(ids[-1]) + 1 if len(ids) else 0
        assert torch.equal(ops.ids_to_offsets(given), offsets[: count + 1])
        assert torch.equal(ops.positions_to_offsets(positions.to(dtype)[leading]), offsets.unique())


@pytest.mark.wiring
def test_the_rows_of_position_ids_are_laid_end_to_end(device):
    positions = torch.tensor([[0, 1, 0], [0, 1, 2]], device=device)
    assert ops.positions_to_offsets(positions).tolist() == [0, 2, 3, 6]


@pytest.mark.wiring
def test_mask(device):
    lengths = torch.tensor([2, 0, 3], dtype=torch.int32, device=device)
    assert ops.sequence_mask(lengths).tolist() == [[1, 1, 0], [0, 0, 0], [1, 1, 1]]
    assert ops.sequence_mask(lengths, length=2).tolist() == [[1, 1], [0, 0], [1, 1]]
    assert ops.sequence_mask(lengths[:0]).shape == (0, 0)


@pytest.mark.wiring
def test_bad_values_are_named(device):
    for convert, values, error, match in [
        (
            ops.ids_to_offsets,
            [0, 2, 1, 1],
            ValueError,
            r"ids\[2\] is 1, expected at least the entry",
        ),
        (ops.ids_to_offsets, [0, 0, -1], IndexError, r"ids\[2\] is -1"),
        (ops.ids_to_offsets, [[0], [0]], ValueError, r"expected \[T\] or \[1, T\]"),
        (ops.positions_to_offsets, [1, 2], ValueError, r"position_ids\[0\] is 1, expected 0"),
        (ops.positions_to_offsets, [0, 1, 3], ValueError, r"position_ids\[2\] is 3"),
        (ops.positions_to_offsets, [[0, 1], [2, 3]], ValueError, r"position_ids\[1, 0\] is 2"),
        (ops.offsets_to_ids, [0, 3, 2], ValueError, r"offsets\[1\] is 3"),
        (ops.sequence_mask, [1, -1], ValueError, r"lengths\[1\] is -1"),
    ]:
        with pytest.raises(error, match=match):
            convert(torch.tensor(values, device=device))
    with pytest.raises(IndexError, match=r"ids\[1\] is 2, expected a value in \[0, 2\)"):
        ops.ids_to_offsets(torch.tensor([0, 2]), count=2)

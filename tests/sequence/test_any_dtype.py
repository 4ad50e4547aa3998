"""Operators that only move rows take any dtype and trailing shape, and change no bit."""

import pytest
import torch

import paddle_ops as ops
from tests.support import offsets_of

LENGTHS = [2, 0, 37, 1]
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bfloat16]
DTYPES += [torch.float64, torch.float8_e4m3fn, torch.complex64, torch.complex128]


def as_bytes(x):
    return x.cpu().contiguous().flatten().view(torch.uint8)


def each_move(x, offsets):
    """Yields each result, with the rows of x that it must hold."""
    device, numbers = x.device, torch.arange(len(x))
    sequences, some = numbers.split(LENGTHS), offsets[[0, 2, 3, 4]]
    padded, lengths = ops.sequence_pad(x, offsets)
    yield padded[2], sequences[2]
    yield ops.sequence_unpad(padded, lengths)[0], numbers
    yield ops.sequence_unpad(padded, mask=ops.sequence_mask(lengths))[0], numbers
    yield ops.sequence_reverse(x, offsets), torch.cat([s.flip(0) for s in sequences])
    yield ops.sequence_expand(x[:4], offsets), torch.repeat_interleave(torch.tensor(LENGTHS))
    yield ops.sequence_pool(x, some, reduce="first"), [0, 2, 39]
    yield ops.sequence_pool(x, some, reduce="last"), [1, 38, 39]
    yield ops.sequence_select(x, offsets, (numbers % 3 == 0).to(device))[0], numbers[::3]
    yield ops.sequence_slice(x, some, 0, 1)[0], [0, 2, 39]
    twice = torch.cat([s.repeat(2) for s in sequences])
    yield ops.sequence_concat([(x, offsets)] * 2)[0], twice


@pytest.mark.parametrize("trailing", [(), (3,), (2, 1, 8)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_arrive_bit_for_bit(dtype, trailing, device):
    size = torch.Size(trailing).numel() * dtype.itemsize
    bits = torch.randint(2 if dtype is torch.bool else 256, (40, size), dtype=torch.uint8)
    bits[:, 1::2] &= 0xBF if dtype.is_floating_point or dtype.is_complex else 0xFF  # No NaN.
    x = bits.view(dtype).view(40, *trailing).to(device)
    for result, rows in each_move(x, offsets_of(LENGTHS, device)):
        assert result.dtype == dtype and result.shape == (len(rows), *trailing)
        assert torch.equal(as_bytes(result), bits[rows].flatten())


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, -100),
        (torch.int64, 2**63 - 1),
        (torch.int8, -128),
        (torch.int16, 3.0),
        (torch.bool, True),
        (torch.complex64, 1 - 2j),
        (torch.complex64, 1.5),
    ],
    ids=str,
)
def test_pad_values_are_exact(dtype, value, device):
    for trailing in [(), (16,)]:
        x, offsets = torch.zeros(1, *trailing, dtype=dtype, device=device), offsets_of([1, 0])
        padded, _ = ops.sequence_pad(x, offsets, pad_value=value)
        last = ops.sequence_pool(x, offsets, reduce="last", pad_value=value)
        for result in (padded, last):
            assert result.dtype == dtype
            assert [set(row.flatten().tolist()) for row in result] == [{0}, {value}]


@pytest.mark.wiring
def test_a_pad_value_that_the_dtype_cannot_hold_is_refused():
    for dtype, value in [
        (torch.uint8, -1),
        (torch.int64, 0.5),
        (torch.int32, -torch.inf),
        (torch.bool, 2),
    ]:
        with pytest.raises(ValueError, match=f"pad_value is {value}, which {dtype} cannot hold"):
            ops.sequence_pad(torch.zeros(1, dtype=dtype), offsets_of([1]), pad_value=value)


@pytest.mark.wiring
def test_complex_rows_have_derivatives():
    x = torch.randn(40, 1, dtype=torch.complex128, requires_grad=True)

    def moves(x):
        return tuple(result for result, _ in each_move(x.conj(), offsets_of(LENGTHS)))

    assert torch.autograd.gradcheck(moves, [x], check_forward_ad=True, fast_mode=True)


@pytest.mark.wiring
def test_dimension_0_is_the_rows_even_if_there_is_one():
    x = torch.arange(6).view(1, 3, 2)
    assert torch.equal(ops.sequence_reverse(x, offsets_of([1])), x)
    assert torch.equal(ops.sequence_pad(x, offsets_of([1]))[0], x[None])
    with pytest.raises(ValueError, match="expected 3 rows in dimension 0"):
        ops.sequence_pad(x, offsets_of([3]))

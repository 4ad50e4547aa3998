"""Offsets and masks from lengths, and sizes that have to be read from the data."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import as_int, check_integers
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops._core.torch_private import assert_async

NO_LIMIT = -1


def refuse_entries(
    name: str, values: Tensor, is_bad: Tensor, expected: str, waits: bool, error: type = ValueError
) -> None:
    """For an operator's `run`. Raises for the first bad entry, or asserts if CUDA may not wait."""
    if not (waits or values.is_cpu):
        assert_async(~is_bad.any(), f"paddle_ops: in {name}, expected {expected}")
    elif is_bad.any():
        where = is_bad.nonzero()[0].tolist()
        raise error(f"{name}{where} is {values[tuple(where)].item()}, expected {expected}")


def running_total(counts: Tensor) -> Tensor:
    """For an operator's `run`: a zero, then the int64 running sum."""
    out = counts.new_zeros(counts.shape[0] + 1, dtype=torch.int64)
    torch.cumsum(counts, 0, out=out[1:])
    return out


@operator("lengths_to_offsets", is_graph_safe=False)
class OffsetsOf(Operator):
    lengths: Tensor
    limit: SymInt = NO_LIMIT
    waits: bool = False

    def fake(self) -> Tensor:
        return self.lengths.new_empty((self.lengths.shape[0] + 1,), dtype=torch.int64)

    def run(self) -> Tensor:
        lengths, out = self.lengths, running_total(self.lengths)
        is_bad = lengths.minimum(out[1:]) < 0  # The first sum that overflows is negative.
        bound = "keeps the total below 2^63"
        if self.limit != NO_LIMIT:
            is_bad |= lengths > self.limit
            bound = f"at most the padded length, {self.limit}"
        expected = f"a length that is not negative and {bound}"
        refuse_entries("lengths", lengths, is_bad, expected, self.waits)
        return out


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """Turns lengths `[B]` into int64 offsets `[B + 1]`.

    >>> lengths_to_offsets(torch.tensor([2, 0, 3]))
    tensor([0, 2, 2, 5])
    """
    check_integers("lengths", lengths)
    return OffsetsOf(lengths).apply()


def read_size(name: str, size: Tensor) -> int:
    """Waits for a size that the caller left out. A negative one gives 0, which no check accepts."""
    if size.is_meta:
        raise NotImplementedError(f"meta tensors hold no data to find `{name}` from; pass it")
    value: Any = size.clamp(min=0).item()
    torch._check(value >= 0)
    return value


def given_or_last(name: str, size: int | None, offsets: Tensor) -> int:
    return read_size(name, offsets[-1]) if size is None else as_int(name, size, 0)


def longest_of(offsets: Tensor) -> int:
    return read_size("length", offsets.diff(prepend=offsets[:1]).max())


def sequence_mask(lengths: Tensor, *, length: int | None = None) -> Tensor:
    """A bool `[B, length]` that is true in the first `lengths[i]` places of row i.

    Args:
        lengths: `[B]`.
        length: by default the largest of them. Passing it spares CUDA a host sync.

    >>> sequence_mask(torch.tensor([2, 0, 1])).tolist()
    [[True, True], [False, False], [True, False]]
    """
    check_integers("lengths", lengths)
    offsets = OffsetsOf(lengths, waits=length is None).apply()
    length = longest_of(offsets) if length is None else as_int("length", length, 0)
    return torch.arange(length, device=lengths.device) < offsets.diff()[:, None]

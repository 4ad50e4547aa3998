"""Offsets from lengths, and sizes that have to be read from the data."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import check_integers
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops._core.torch_private import assert_async

NO_LIMIT = -1


@operator("lengths_to_offsets", is_graph_safe=False)
class OffsetsOf(Operator):
    lengths: Tensor
    limit: SymInt = NO_LIMIT
    waits: bool = False

    def fake(self) -> Tensor:
        return self.lengths.new_empty((self.lengths.shape[0] + 1,), dtype=torch.int64)

    def run(self) -> Tensor:
        out, lengths, limit, waits = self.fake(), self.lengths, self.limit, self.waits
        bad = lengths < 0
        expected = "a length that is not negative"
        if limit != NO_LIMIT:
            bad |= lengths > limit
            expected += f" and at most the padded length, {limit}"
        if not (waits or lengths.is_cpu):
            assert_async(~bad.any(), f"paddle_ops: expected {expected}")
        elif bad.any():
            position = int(bad.nonzero()[0])
            raise ValueError(
                f"lengths[{position}] is {int(lengths[position])}, expected {expected}"
            )
        out[:1].zero_()
        torch.cumsum(lengths, 0, out=out[1:])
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

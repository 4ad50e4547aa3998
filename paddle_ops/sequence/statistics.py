"""Variance, log-sum-exp and log-softmax of each sequence, composed from the segment operators.

They take packed rows and int64 offsets, and compute in float32 or wider.
"""

import torch
from torch import Tensor

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops.segments.layout import Pooling, Segments
from paddle_ops.segments.reduce import (
    SegmentExtreme,
    SegmentReduce,
    segment_broadcast,
    segment_sum,
)


def _lengths(offsets: Tensor, like: Tensor) -> Tensor:
    return offsets.diff()[(..., *[None] * (like.dim() - 1))]


def _minus(x: Tensor, pooled: Tensor, offsets: Tensor) -> Tensor:
    return x - segment_broadcast(pooled, x.shape[0], Segments(offsets))


def _filled(x: Tensor, is_kept: Tensor, fill: float) -> Tensor:
    """As in the kernels, a `fill` beyond the range of `x` becomes infinite."""
    return x.where(is_kept, x.new_full((), fill, dtype=torch.float64).to(x.dtype))


def variance(x: Tensor, offsets: Tensor, fill: float, correction: int, is_root: bool) -> Tensor:
    """From the distances to the mean, since a mean of squares would cancel."""
    wide, segments = x.to(accumulator_dtype(x.dtype)), Segments(offsets)
    # The mean of large numbers has a rounding error that would pass for a spread.
    first = SegmentReduce(wide.detach(), pooling=Pooling.FIRST, segments=segments).apply()
    wide = _minus(wide, first, offsets)
    mean = SegmentReduce(wide, pooling=Pooling.MEAN, segments=segments).apply()
    distances, divisors = _minus(wide, mean, offsets), _lengths(offsets, x) - correction
    result = segment_sum(distances * distances, segments) / divisors.clamp(min=1)
    if is_root:  # As in torch, the slope at 0 counts as 0.
        result = result.where(result != 0, 1).sqrt().where(result != 0, 0)
    return _filled(result, divisors > 0, fill).to(x.dtype)


def _shift_and_log(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each maximum, x minus it, and the log of the sum of the exponentials of that.

    The last two are NaN under an infinite maximum. Under -inf they are -inf and 0.
    """
    wide = x.to(accumulator_dtype(x.dtype))
    largest = SegmentExtreme(wide.detach(), offsets, False, -torch.inf).apply()[0]
    is_masked = largest == -torch.inf
    shifted = _minus(wide, largest.masked_fill(is_masked, 0), offsets)
    sums = segment_sum(shifted.exp(), Segments(offsets))
    return largest, shifted, sums.masked_fill(is_masked, 1).log()


def log_sum_exp(x: Tensor, offsets: Tensor, fill: float) -> Tensor:
    largest, _, logs = _shift_and_log(x, offsets)
    result = (largest + logs).where(largest != torch.inf, largest)
    return _filled(result, _lengths(offsets, x) > 0, fill).to(x.dtype)


def log_softmax(x: Tensor, offsets: Tensor) -> Tensor:
    _, shifted, logs = _shift_and_log(x, offsets)
    return _minus(shifted, logs, offsets).to(x.dtype)

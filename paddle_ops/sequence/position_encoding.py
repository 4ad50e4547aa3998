"""Sinusoidal position encoding that restarts in each sequence."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from paddle_ops._core.batching import fold_into_sequences
from paddle_ops._core.checks import (
    accumulator_dtype,
    as_float,
    as_int,
    check_device,
    check_integers,
    check_shape,
)
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator
from paddle_ops._core.reuse import Store
from paddle_ops.segments.checked import checked_indices, upload
from paddle_ops.sequence.batch import Batch, pack

_encode = entry("position_encoding")
_DIGITS, _LEVELS = 256, 4
_WIDEST_DIGIT_TABLE = 2048  # Such a table takes 8 KB for each column.
_tables: Store[Tensor] = Store(capacity=16)


def _build_table(like: Tensor, base: float, interleaved: bool) -> Tensor:
    """One of the tables that csrc/ops/position_encoding.h describes, computed in float64."""
    half = like.shape[1] // 2
    numbers = torch.arange(max(half, _DIGITS), dtype=torch.float64, device=like.device)
    if interleaved:
        exponents = numbers[:half] / half
    else:
        exponents = numbers[:half] / (half - 1) if half > 1 else numbers[1 : half + 1]
    if like.shape[1] > _WIDEST_DIGIT_TABLE:
        turns = (1 / (2 * math.pi * base**exponents)).frac()
        pairs = (turns, turns), (torch.full_like(turns, -0.25), torch.zeros_like(turns))
        return torch.stack([torch.stack(pair, int(interleaved)).flatten() for pair in pairs])
    positions = torch.cat([numbers[:_DIGITS] * _DIGITS**level for level in range(_LEVELS)])
    angles = positions[:, None] / base**exponents
    sin, cos = (x.to(accumulator_dtype(like.dtype)) for x in (angles.sin(), angles.cos()))

    def rows(*pairs: tuple[Tensor, Tensor]) -> Tensor:
        """Each pair fills the sine columns and the cosine columns of every other row."""
        return torch.stack([torch.stack(p, 2 if interleaved else 1).flatten(1) for p in pairs], 1)

    first = rows((sin, cos), (cos, -sin))[:_DIGITS]
    return torch.cat([first, rows((sin, sin), (cos, cos))[_DIGITS:]]).flatten(0, 1)


@operator("position_encoding")
class PositionEncoding(Operator):
    x: Tensor
    offsets: Tensor
    starts: Tensor | None
    start: SymInt
    alpha: float
    beta: float
    base: float
    interleaved: bool

    linear_in = (("x",),)
    constants: ClassVar = {"beta": 0.0}

    def run(self) -> Tensor:
        x, table = self.x, None
        if self.beta != 0:
            key = x.shape[1], x.dtype is torch.float64, x.device, self.base, self.interleaved
            table = _tables.get(key, x, lambda: _build_table(x, self.base, self.interleaved))
        return _encode(x, self.offsets, table, self.starts, self.start, self.alpha, self.beta)

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        if self.alpha == 1:
            return {"x": grad}
        return {"x": self.but(x=grad, starts=None, start=0, beta=0.0).apply()}

    def fold(self, samples: Samples) -> Tensor | None:
        starts = None if self.starts is None else self.starts.flatten().repeat(samples.size)
        return fold_into_sequences(self, samples, "x", starts=starts)


def check_scales(alpha: float, beta: float, base: float) -> tuple[float, float, float]:
    alpha, beta, base = as_float("alpha", alpha), as_float("beta", beta), as_float("base", base)
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not value >= 0:
            raise ValueError(f"{name} is {value}, expected a number that is not negative")
    if not 0 < base < math.inf:
        raise ValueError(f"base is {base}, expected a positive number")
    return alpha, beta, base


def _per_sequence(start: Tensor, batch: Batch) -> Tensor:
    check_integers("start", start, (0, 1))
    count = batch.offsets.shape[0] - 1
    start = start.expand(count) if start.dim() == 0 else start
    check_shape("start", start, (count,))
    if start.is_cpu and not batch.rows.is_cpu:
        return upload("start", checked_indices(start, 2**31, "start", wide=True), batch.rows.device)
    check_device("start", start, batch.rows.device)
    return start.to(torch.int64, copy=True)  # Autograd saves it, and a decoder will advance it.


def add_position_encoding(
    x: Tensor,
    offsets: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    start: int | Tensor = 0,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Tensor:
    """Computes `alpha * x + beta * encoding`, with positions restarting in each sequence.

    With h = D / 2, columns k and h + k hold the sine and cosine of `t / base^(k / (h - 1))`, as in
    Paddle. With `interleaved`, columns 2k and 2k + 1 hold those of `t / base^(2k / D)`, as in the
    Transformer paper.

    Args:
        x: `[T, D]` or `[1, T, D]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged. D is even.
        alpha, beta: not negative.
        start: the first row's position: an int, or a tensor `[B]`, below 2^31.

    Returns:
        A tensor of the shape and form of `x`.

    >>> add_position_encoding(torch.zeros(2, 2), torch.tensor([0, 1, 2])).tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    batch = pack(x, offsets)
    if batch.rows.shape[1] % 2:
        raise ValueError(f"x has width {batch.rows.shape[1]}, expected an even width")
    scales = check_scales(alpha, beta, base)
    starts = _per_sequence(start, batch) if isinstance(start, Tensor) else None
    first = as_int("start", start, 0) if starts is None else 0
    call = PositionEncoding(batch.rows, batch.offsets, starts, first, *scales, interleaved)
    return batch.restore(call.apply())

"""What the operators compute, in plain PyTorch, one segment at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from paddle_ops.check.sample import HEIGHT, TAPS, Sample

Function = Callable[[Tensor], Tensor]
REDUCTIONS: dict[str, Function] = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "sqrt": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "max": lambda rows: rows.max(0).values,
    "min": lambda rows: rows.min(0).values,
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "var": lambda rows: rows.var(0, correction=0),
    "logsumexp": lambda rows: rows.logsumexp(0),
}


def each(s: Sample, x: Tensor, function: Function) -> Tensor:
    return torch.cat([function(rows) for rows in x.split(s.sizes)])


def pool(s: Sample, x: Tensor, reduce: str = "sum") -> Tensor:
    return each(s, x, lambda rows: REDUCTIONS[reduce if len(rows) else "sum"](rows)[None])


def softmax(s: Sample, x: Tensor) -> Tensor:
    return each(s, x, lambda rows: rows.softmax(0))


def by_id(s: Sample, x: Tensor) -> Tensor:
    return x.new_zeros(HEIGHT, *x.shape[1:]).index_add(0, s.ids, x)


def windows(s: Sample, x: Tensor, before: int = 1, padding: Tensor | None = None) -> Tensor:
    """`[total, TAPS, width]`, for windows that start `before` rows early."""
    edge = x.new_zeros(TAPS - 1, x.shape[1]) if padding is None else padding

    def of_one(rows: Tensor) -> Tensor:
        padded = torch.cat([edge[:before], rows, edge[before:]])
        return torch.stack([padded[tap : tap + len(rows)] for tap in range(TAPS)], 1)

    return each(s, x, of_one)


def window_gradients(s: Sample) -> tuple[Tensor, ...]:
    x, padding = (s.numbers("any", rows, s.width).requires_grad_() for rows in (s.total, TAPS - 1))
    projected = windows(s, x, 1, padding).flatten(1)
    return torch.autograd.grad(projected, (x, padding), s.windows, create_graph=True)


def sinusoids(positions: Tensor, pairs: int) -> Tensor:
    angles = positions[:, None] / 1e4 ** (torch.arange(pairs, dtype=torch.float64) / pairs)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def pad(s: Sample, x: Tensor) -> Tensor:
    return each(s, x, lambda rows: F.pad(rows, (0, 0, 0, s.longest - len(rows)))[None])

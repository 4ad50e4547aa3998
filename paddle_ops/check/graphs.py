"""The checks of attention and of messages along the entries of a pattern."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops as po
from paddle_ops.check import plain
from paddle_ops.check.case import TOLERANCES, Case, Route
from paddle_ops.check.sample import HEADS, HEIGHT, Sample
from paddle_ops.sparse.attention.head_dots import head_dots
from paddle_ops.sparse.edge_lists import Graph

DROPOUT = 0.5


def _attention(name: str, ours: Route, stock: Route) -> Case:
    """In a long row, the scores' gradients nearly cancel. Plain float32 is off by 2.6e-4 there."""
    return Case(name, ours, stock, TOLERANCES | {torch.float32: 2e-4})


def _attend(s: Sample, scores: Tensor, kept: Tensor | float = 1) -> Tensor:
    return plain.pool(s, (plain.softmax(s, scores) * kept)[..., None] * s.head_messages[s.ids])


def _dots(s: Sample) -> Tensor:
    return (s.head_pooled[s.rows] * s.head_table[s.ids]).sum(2) / s.width**0.5


def _sums(s: Sample) -> Tensor:
    return F.leaky_relu(s.head_pooled[s.rows] + s.head_table[s.ids], 0.25)


def _operands(s: Sample) -> tuple[Tensor, Tensor, Tensor, po.SparseMatrix]:
    return s.head_pooled, s.head_table, s.head_messages, s.pattern


def _gat(s: Sample) -> Tensor:
    target, source, value, pattern = _operands(s)
    return po.additive_attention(
        target[..., 0], source[..., 0], value, pattern, negative_slope=0.25
    )


def _with_dropout(*operands: Any) -> Tensor:
    """The same entries are dropped at every call on one device."""
    device = operands[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(0)
        return po.sparse_attention(*operands, dropout_p=DROPOUT)


def _kept(s: Sample) -> Tensor:
    """Dropout's factors. Each entry gets its own value, whose gradient shows if it was kept."""
    offsets, columns = s.offsets.to(s.tested), torch.arange(s.total, device=s.tested)
    pattern = po.SparseMatrix.csr(offsets, columns, None, (s.count, s.total))
    query, key = (torch.zeros(n, HEADS, 1, device=s.tested) for n in pattern.shape)
    value = torch.zeros_like(key, requires_grad=True)
    (shares,) = torch.autograd.grad(_with_dropout(query, key, value, pattern).sum(), value)
    return (shares[..., 0] != 0).to("cpu", s.dtype) / (1 - DROPOUT)


def _by_value(s: Sample, out: Tensor) -> Tensor:
    """A gradient that can itself be differentiated."""
    upstream = s.numbers("upstream", *out.shape)
    return torch.autograd.grad(out, s.head_messages, upstream, create_graph=True)[0]


def _edges(s: Sample) -> Tensor:
    return torch.stack([s.ids + s.positions, s.rows]) % HEIGHT


def _smoothed(s: Sample) -> Tensor:
    """What an accelerated GCNConv does with a new graph."""
    pattern, weights = Graph(_edges(s), is_kept=True).normalized(s.table, None, 1, False, 1.0)
    return po.SparseMatrix(pattern, weights) @ s.table


def _plainly_smoothed(s: Sample) -> Tensor:
    sources, targets = _edges(s)
    ones = s.table.new_ones(s.total)
    counts = s.table.new_zeros(HEIGHT, HEIGHT).index_put((targets, sources), ones, accumulate=True)
    scale = counts.sum(1).rsqrt().nan_to_num(posinf=0)
    return (scale[:, None] * counts * scale) @ s.table


# fmt: off
CASES = [
    _attention("sparse_attention",
               lambda s: po.sparse_attention(*_operands(s), bias=s.head_values),
               lambda s: _attend(s, _dots(s) + s.head_values)),
    _attention("sparse_attention with dropout",
               lambda s: _with_dropout(*_operands(s)),
               lambda s: _attend(s, _dots(s), _kept(s))),
    _attention("sparse_attention, second derivative",
               lambda s: _by_value(s, _with_dropout(*_operands(s))),
               lambda s: _by_value(s, _attend(s, _dots(s), _kept(s)))),
    _attention("additive_attention", _gat, lambda s: _attend(s, _sums(s)[..., 0])),
    _attention("additive_attention with a weight",
               lambda s: po.additive_attention(*_operands(s), weight=s.head_weight,
                                               negative_slope=0.25),
               lambda s: _attend(s, (_sums(s) * s.head_weight).sum(2))),
    Case("aggregate add, relu",
         lambda s: po.aggregate(s.pattern, s.table, s.x, activation="relu"),
         lambda s: plain.pool(s, (s.table[s.ids] + s.x).relu())),
    Case("aggregate mul, mean",
         lambda s: po.aggregate(s.pattern, s.table, s.x, combine="mul", reduce="mean"),
         lambda s: plain.pool(s, s.table[s.ids] * s.x, "mean")),
    Case("aggregate add, max",
         lambda s: po.aggregate(s.pattern, s.table, s.x, reduce="max"),
         lambda s: plain.pool(s, s.table[s.ids] + s.x, "max")),
    Case("geometric.accelerate, a GCN's product", _smoothed, _plainly_smoothed),
    Case("geometric.accelerate, a GAT's scores",
         lambda s: head_dots(s.head_table, s.head_weight[None])[0],
         lambda s: (s.head_table * s.head_weight).sum(2)),
]
# fmt: on

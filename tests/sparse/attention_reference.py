"""Attention and messages over an edge list, in float64 and from stock torch."""

import torch.nn.functional as F

from tests import reference as ref


def _wide(x):
    return x.cpu().double()


def _attend(rows, cols, count, scores, value, kept):
    return ref.spmm(rows, cols, ref.sparse_softmax(rows, scores, count) * kept, count, value)


def dot(rows, cols, query, key, value, bias=None, scale=None, kept=1):
    scale = max(query.shape[2], 1) ** -0.5 if scale is None else scale
    scores = ref.sddmm(rows, cols, query, key) * scale + (0 if bias is None else _wide(bias))
    return _attend(rows, cols, len(query), scores, value, kept)


def additive(rows, cols, target, source, value, weight=None, negative_slope=0.2, kept=1):
    scores = F.leaky_relu(ref.sampled_add(rows, cols, target, source), negative_slope)
    scores = scores if weight is None else (scores * _wide(weight)).sum(2)
    return _attend(rows, cols, len(target), scores, value, kept)


def aggregate(rows, cols, count, x, edge, combine="add", activation=None, reduce="sum"):
    nodes = _wide(x)[cols.cpu()]
    messages = nodes + _wide(edge) if combine == "add" else nodes * _wide(edge)
    order, offsets = ref._by_row(rows, count)
    return ref.sequence_pool((messages.relu() if activation else messages)[order], offsets, reduce)

"""Batches for an EmbeddingBagCollection, and the same lookup by torch's bags."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn import functional

from paddle_ops import nn
from tests.support import exact, offsets_of

# Two widths that take turns, a shared table, and one that no feature reads.
MIXED = {"num_embeddings": [5, 40, 3, 1], "embedding_dim": [16, 3, 16, 3], "features": [2, 1, 0, 2]}
ALIKE = {"num_embeddings": [7, 1, 30], "embedding_dim": 32}
MODES = ["sum", "mean", "max", "weighted"]


class Batch(NamedTuple):
    input: torch.Tensor
    offsets: torch.Tensor | None
    per_sample_weights: torch.Tensor | None


def collection(sizes, mode="sum", **options):
    layer = nn.EmbeddingBagCollection(**sizes, mode=mode.replace("weighted", "sum"), **options)
    for weight in layer.parameters():
        weight.data.copy_(exact(*weight.shape))
    return layer


def batch_for(layer, mode="sum", samples=5, longest=4):
    """With `longest=None`, one id for each feature. Small ids are the most frequent."""
    like, heights = next(layer.parameters()), [layer.num_embeddings[t] for t in layer.features]

    def draw(count, height):
        return (torch.rand(count) ** 3 * height).long()

    if longest is None:
        ids, offsets = torch.stack([draw(samples, height) for height in heights], 1), None
    else:
        lengths = torch.randint(longest + 1, (len(heights), samples))
        ids = torch.cat([draw(int(n.sum()), height) for n, height in zip(lengths, heights)])
        offsets = offsets_of(lengths.flatten().tolist(), like.device)
    weights = exact(*ids.shape).to(like).requires_grad_() if mode == "weighted" else None
    return Batch(ids.to(like.device), offsets, weights)


def by_torch(layer, params, ids, offsets, weights):
    """The layer's output for these float64 `params` by name, from one of torch's bags a feature."""
    ids, count = ids.cpu(), len(layer.features)
    if offsets is None:
        ids, offsets = ids.T.flatten(), torch.arange(ids.numel() + 1)
        weights = None if weights is None else weights.T.flatten()
    offsets, samples, outs = offsets.cpu(), (len(offsets) - 1) // count, []
    for t, (begin, end) in zip(layer.features, pairwise(i * samples for i in range(count + 1))):
        name, first = layer.places[t]
        table, span = params[name][first:][: layer.num_embeddings[t]], slice(*offsets[[begin, end]])
        own = None if weights is None else weights[span]
        starts = offsets[begin:end] - offsets[begin]
        outs.append(
            functional.embedding_bag(
                ids[span], table, starts, mode=layer.mode, per_sample_weights=own
            )
        )
    return torch.cat(outs, 1)


def wide(x):
    return None if x is None else x.detach().cpu().double().clone().requires_grad_()

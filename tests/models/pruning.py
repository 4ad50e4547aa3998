"""Pruned models, and a list of their sparse layers."""

import torch
from torch.nn.utils import prune

from paddle_ops import nn
from paddle_ops.nn.sparse_linear import dense_kind


def pruned(model, amount=0.8, keeps_masks=False):
    for layer in model.modules():
        if dense_kind(layer):
            prune.l1_unstructured(layer, "weight", amount)
            if not keeps_masks:
                prune.remove(layer, "weight")
    return model


def sparse_names(model):
    named = model.named_modules(remove_duplicate=False)
    return [name for name, layer in named if isinstance(layer, nn.SparseLinear)]


def encoder_layer():
    return torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


def tied_pair():
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 6))
    model[2].weight = model[0].weight
    return model

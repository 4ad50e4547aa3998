"""Copies a model into stock PyTorch, for exporters and quantizers that know no other operators."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils import prune

from paddle_ops import nn
from paddle_ops.nn.models.swap import check_model, swap
from paddle_ops.nn.parameters import as_parameter, current, pruned_names
from paddle_ops.nn.stock import bags, matrix, sequence


def _dense_layer(layer: nn.SparseLinear, weights: dict[Tensor, Parameter]) -> Module:
    is_turned = layer.replaces == "Conv1D"
    if layer.values not in weights:
        values = current(layer, "values")
        weight = layer.weight.with_values(values.detach()).to_dense()
        weight = weight.T.contiguous() if is_turned else weight
        weights[layer.values] = Parameter(weight, values.requires_grad)
    with torch.device("meta"):
        if is_turned:
            from transformers.pytorch_utils import Conv1D

            dense = Conv1D(layer.out_features, layer.in_features)
        else:
            dense = torch.nn.Linear(layer.in_features, layer.out_features)
    dense.weight, dense.bias = weights[layer.values], as_parameter(layer, "bias")
    return dense


def _converters() -> dict[type[Module], Callable[[Any], Module]]:
    """Subclasses come before their bases."""
    weights: dict[Tensor, Parameter] = {}
    return {
        nn.SparseLinear: lambda layer: _dense_layer(layer, weights),
        nn.SparseParameter: matrix.StockSparseParameter,
        nn.EmbeddingBag: bags.stock_bag,
        torch.nn.EmbeddingBag: bags.stock_bag,
        nn.EmbeddingBagCollection: bags.StockEmbeddingBagCollection,
        nn.AddPositionEncoding: sequence.StockAddPositionEncoding,
        nn.ContextProjection: sequence.StockContextProjection,
        nn.PackedConv1d: sequence.StockPackedConv1d,
        nn.RowConv: sequence.StockRowConv,
        nn.SequenceConv: sequence.StockSequenceConv,
        nn.SequencePool: sequence.StockSequencePool,
    }


def _kind_of(name: str, layer: Module, kinds: Any) -> type[Module] | None:
    kind = next((kind for kind in kinds if isinstance(layer, kind)), None)
    if kind is None or type(layer).forward is kind.forward:
        return kind
    if kind is torch.nn.EmbeddingBag:
        return None
    raise TypeError(
        f"{name or 'the model'} is a {type(layer).__name__}, whose forward is not that of "
        f"{kind.__name__}; load its state dict into a model with a plain one, and convert that"
    )


def _copy_without_masks(model: Module) -> Module:
    # What pruning or a norm computed from parameters is part of a graph, which deepcopy refuses.
    attributes = [x for layer in model.modules() for x in vars(layer).values()]
    computed = [x for x in attributes if isinstance(x, Tensor) and not x.is_leaf]
    twin = copy.deepcopy(model, {id(x): x.detach().clone() for x in computed})
    for layer in twin.modules():
        for name in pruned_names(layer):
            source = getattr(layer, f"{name}_orig")  # `remove` overwrites it, and it may be tied.
            setattr(layer, f"{name}_orig", Parameter(source.detach(), source.requires_grad))
            prune.remove(layer, name)
    return twin


def to_stock(model: Module) -> Any:
    """A copy of `model` whose layers use only torch's own operators, and take the same calls.

    It exports to ONNX with dynamic sizes, and `quantize_dynamic` converts its linear layers and
    those of its bags that it can get right. Calls of our functions in your own `forward` stay.

    >>> from paddle_ops import SparseMatrix
    >>> to_stock(nn.SparseLinear(SparseMatrix.from_dense(torch.eye(3))))
    Linear(in_features=3, out_features=3, bias=True)
    """
    check_model(model)
    converters = _converters()
    kinds = {name: _kind_of(name, layer, converters) for name, layer in model.named_modules()}
    twin = _copy_without_masks(model)
    replacements = {
        layer: converters[kind](layer)
        for name, layer in twin.named_modules()
        if (kind := kinds.get(name))
    }
    if geometric := sys.modules.get("paddle_ops.geometric.layer"):
        accelerated = [x for x in twin.modules() if isinstance(x, geometric.Accelerated)]
        replacements |= {x: copy.copy(x) for x in accelerated}  # That gives the stock class.
    return swap(twin, replacements)

"""Turns the pruned linear layers of a model into sparse ones."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch.nn import Module

from paddle_ops._core.checks import as_float
from paddle_ops._core.modes import is_plain
from paddle_ops.nn.models.direct_reads import layers_read_directly
from paddle_ops.nn.models.optimizers import refuse_stale_optimizers
from paddle_ops.nn.models.swap import check_model, swap
from paddle_ops.nn.parameters import computes_like, current, pruned_names, sources_of
from paddle_ops.nn.sparse_linear import SparseLinear, dense_class

# With those that torch's pruning, norms and parametrizations give.
_OWN_NAMES = r"(weight|bias)(_orig|_mask|_[guv])?|parametrizations(\..*)?"


def is_plain_linear(layer: Module) -> bool:
    return (dense := dense_class(layer)) is not None and computes_like(layer, dense)


def _has_other_state(layer: Module) -> bool:
    """Whether a swap would lose a parameter, buffer or submodule that someone has added."""
    named = chain(layer.named_parameters(), layer.named_buffers(), layer.named_children())
    return any(not re.fullmatch(_OWN_NAMES, n) for n, _ in named)


def with_bias_of(dense: Module, sparse: SparseLinear) -> SparseLinear:
    """The same Parameter keeps its ties, and its place in an optimizer."""
    if isinstance(dense.bias, torch.nn.Parameter):
        sparse.bias = dense.bias
    return sparse


def _excluded(model: Module, names: Iterable[str]) -> set[Module]:
    by_name, found = dict(model.named_modules(remove_duplicate=False)), set[Module]()
    for name in [names] if isinstance(names, str) else names:
        if name not in by_name:
            raise ValueError(f"exclude has {name!r}, which is not a submodule of the model")
        found.update(by_name[name].modules())
    return found


def _holders(model: Module) -> dict[int, set[Module]]:
    """By the address of a tensor, which a transposed tie shares too."""
    holders = defaultdict(set)
    for module in model.modules():
        # A parametrization's tensors belong to the layer that it serves.
        if not isinstance(module, torch.nn.utils.parametrize.ParametrizationList):
            own = module.parameters(recurse=False), module.buffers(recurse=False)
            for x in chain(*own, sources_of(module, "weight")):
                if is_plain(x) and x.layout == torch.strided:
                    holders[x.data_ptr()].add(module)
    return holders


def _is_sparse_enough(name: str, layer: Module, min_zeros: float) -> bool:
    if not is_plain(*layer.parameters()):
        raise ValueError(
            f"the weight of {name or 'the layer'} is not an ordinary tensor with data; call "
            "sparsify after loading and before sharding, or name the layer in `exclude`"
        )
    weight = current(layer, "weight")
    zeros = weight.numel() - int(weight.count_nonzero())
    if zeros == weight.numel() and weight.requires_grad and "weight" not in pruned_names(layer):
        return False  # It starts at zero, like a new adapter, and needs entries to train.
    # Pruning rounds the number of zeros, which must not make `amount=min_zeros` fall short.
    return weight.numel() > 0 and zeros >= round(min_zeros * weight.numel())


def sparsify(model: Module, *, min_zeros: float = 0.7, exclude: Iterable[str] = ()) -> Any:
    """Swaps each pruned `Linear`, or GPT-2 `Conv1D`, for a `SparseLinear`, in place.

    Layers that share a weight share the sparse one. A layer stays dense if its weight is tied to
    something that does, or if its owner reads the weight itself, as with attention's `out_proj`.
    Make the optimizer afterwards.

    Args:
        min_zeros: the least share of zeros in a weight.
        exclude: names of submodules to leave as they are.

    Returns:
        `model`, or its replacement if it is itself such a layer.

    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    >>> model[0].weight.data *= torch.eye(8)
    >>> [type(layer).__name__ for layer in sparsify(model)]
    ['SparseLinear', 'Linear']
    """
    check_model(model)
    if not 0 <= (min_zeros := as_float("min_zeros", min_zeros)) <= 1:
        raise ValueError(f"min_zeros is {min_zeros}, expected a share between 0 and 1")
    kept = _excluded(model, exclude) | layers_read_directly(model)
    sparse = {
        layer: with_bias_of(layer, SparseLinear.from_linear(layer))
        for name, layer in model.named_modules()
        if is_plain_linear(layer)
        and layer not in kept
        and not _has_other_state(layer)
        and _is_sparse_enough(name, layer, min_zeros)
    }
    holders, replacements = _holders(model), dict[Module, Module]()
    for layer, first in sparse.items():
        tied = {layer}.union(*(holders[x.data_ptr()] for x in sources_of(layer, "weight")))
        if layer not in replacements and all(
            other in sparse and sparse[other].has_matrix_of(first) for other in tied
        ):
            for other in tied:
                replacements[other] = sparse[other].tie_to(first)
    refuse_stale_optimizers(replacements)
    return swap(model, replacements)

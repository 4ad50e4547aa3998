"""Loads the checkpoint of a sparsified model into a model as its constructor builds it."""

import os
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import prune

from paddle_ops.nn.matrix_module import BUFFER_KEYS, MatrixModule
from paddle_ops.nn.models.optimizers import refuse_stale_optimizers
from paddle_ops.nn.models.pruned import is_plain_linear, with_bias_of
from paddle_ops.nn.models.swap import check_model, swap
from paddle_ops.nn.parameters import current, pruned_names
from paddle_ops.nn.sparse_linear import SparseLinear, dense_kind
from paddle_ops.rows.shards import is_dtensor
from paddle_ops.sparse.matrix import SparseMatrix

_MATRIX_KEYS = ("values", *BUFFER_KEYS)


def _with_prefixes(model: Module) -> list[tuple[str, Module]]:
    return [(name and f"{name}.", layer) for name, layer in model.named_modules()]


def _load_matrix(layer: MatrixModule, state: Mapping[str, Any], prefix: str) -> None:
    pattern = layer.checked_pattern(state, prefix)
    layer.replace_pattern(pattern)
    if layer.values is not None and prefix + "values" in state:
        layer.values.detach().copy_(state[prefix + "values"])


def _sparse_layer(dense: Module, state: Mapping[str, Any], prefix: str) -> SparseLinear:
    weight, kind = current(dense, "weight"), dense_kind(dense)
    if prefix + "values_orig" in state:  # Pruned again since; a later step restores that.
        state = {**state, prefix + "values": state[prefix + "values_orig"]}
    none = torch.zeros(0, dtype=torch.int64, device="cpu" if weight.is_meta else weight.device)
    shape = weight.shape[:: -1 if kind == "Conv1D" else 1]
    empty = SparseMatrix.coo(none, none, none.to(weight.dtype), shape)
    layer = SparseLinear(empty, dense.bias is not None)
    _load_matrix(layer, state, prefix)
    layer.stand_for(kind)
    layer.values.requires_grad_(weight.requires_grad)
    return with_bias_of(dense, layer)


def _take_sparse_layers(
    model: Module, state: Mapping[str, Any], names: Container[str], prefix: str
) -> Any:
    """Checks every pattern before it swaps any layer. `names` are all of the checkpoint's keys."""
    replacements: dict[Module, Module] = {}
    by_weight: dict[Any, SparseLinear] = {}
    for path, dense in _with_prefixes(model):
        if is_plain_linear(dense) and f"{prefix}{path}indptr" in state:
            layer = replacements[dense] = _sparse_layer(dense, state, prefix + path)
            if layer.has_matrix_of(first := by_weight.setdefault(dense.weight, layer)):
                layer.tie_to(first)
    for path, dense in _with_prefixes(model):  # safetensors stores tied weights under one name.
        is_stored = any(prefix + path + key in names for key in ("indptr", "weight", "weight_orig"))
        if is_plain_linear(dense) and dense.weight in by_weight and not is_stored:
            first = by_weight[dense.weight]
            matrix = {key: getattr(first, key) for key in _MATRIX_KEYS}
            replacements[dense] = _sparse_layer(dense, matrix, "").tie_to(first)
    refuse_stale_optimizers(replacements)
    return swap(model, replacements)


def _is_masked(key: str, state: Mapping[str, Any]) -> bool:
    """Whether this is one of the two tensors that `torch.nn.utils.prune` makes of a weight."""
    name, _, part = key.rpartition("_")
    return part in ("orig", "mask") and f"{name}_orig" in state and f"{name}_mask" in state


def _take_masks(model: Module, state: Mapping[str, Any], prefix: str) -> None:
    """Layers that stayed dense may still be wrapped by `torch.nn.utils.prune`."""
    for path, layer in _with_prefixes(model):
        for name in [name for name, _ in layer.named_parameters(recurse=False)]:
            if _is_masked(f"{prefix}{path}{name}_orig", state):
                prune.identity(layer, name)


def _apply_masks(model: Module) -> None:
    """torch does so when a layer is called, which `out_proj` never is."""
    for layer in model.modules():
        for name in pruned_names(layer):
            setattr(layer, name, getattr(layer, f"{name}_orig") * getattr(layer, f"{name}_mask"))


def load_sparsified(
    model: Module, state_dict: Mapping[str, Any], *, strict: bool = True, assign: bool = False
) -> Any:
    """Swaps the layers that are sparse in `state_dict`, and then calls `model.load_state_dict`.

    Returns:
        `model`, or its replacement if it is itself such a layer.

    >>> from paddle_ops import sparsify
    >>> pruned = sparsify(prune.l1_unstructured(torch.nn.Linear(10, 4), "weight", 0.9))
    >>> load_sparsified(torch.nn.Linear(10, 4), pruned.state_dict())
    SparseLinear(in_features=10, out_features=4, nnz=4, bias=True)
    """
    check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, got {type(state_dict).__name__}")
    model = _take_sparse_layers(model, state_dict, state_dict, "")
    _take_masks(model, state_dict, "")
    model.load_state_dict(state_dict, strict=strict, assign=assign)
    _apply_masks(model)
    return model


def _is_resized(layer: Module, stored: Mapping[str, Any], prefix: str) -> bool:
    if not isinstance(layer, MatrixModule):
        return is_plain_linear(layer) and prefix + "indptr" in stored
    lists = [name for name in ("indices", "order") if prefix + name in stored]
    return any(stored[prefix + name].size != getattr(layer, name).shape for name in lists)


def _check_prefix(stored: Mapping[str, Any], prefixes: list[str]) -> None:
    found = [key for key in stored if key.rpartition(".")[2] == "indptr"]
    if found and not any(prefix + "indptr" in stored for prefix in prefixes):
        raise ValueError(
            f"the checkpoint has sparse weights such as {found[0]!r}, but none under the names of "
            f'the model\'s layers with prefix={prefixes[0]!r}; {{"model": state}} needs "model."'
        )


def resize_for_checkpoint(model: Module, checkpoint: Any, *, prefix: str = "") -> Any:
    """Gives the sparse layers the sizes that `torch.distributed.checkpoint.load` will expect.

    It also swaps dense layers that are sparse in the checkpoint. Call it on every rank, before
    wrapping or sharding the model and before making the optimizer.

    Args:
        checkpoint: the checkpoint's folder, or a `StorageReader`.
        prefix: what precedes the model's keys: "model." if `{"model": state}` was saved.

    Returns:
        `model`, or its replacement if it is itself a dense layer.

    >>> import tempfile
    >>> import torch.distributed.checkpoint as dcp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     saved = SparseLinear(SparseMatrix.from_dense(torch.eye(3))).state_dict()
    ...     _ = dcp.save(saved, checkpoint_id=folder, no_dist=True)
    ...     resize_for_checkpoint(torch.nn.Linear(3, 3), folder)
    SparseLinear(in_features=3, out_features=3, nnz=3, bias=True)
    """
    import torch.distributed.checkpoint as dcp  # It takes a second to import.

    check_model(model)
    is_path = isinstance(checkpoint, str | os.PathLike)
    reader = dcp.FileSystemReader(checkpoint) if is_path else checkpoint
    if not isinstance(reader, dcp.StorageReader):
        raise TypeError(f"checkpoint must be a path or a reader, got {type(checkpoint).__name__}")
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    layers = {prefix + path: layer for path, layer in _with_prefixes(model)}
    _check_prefix(stored, list(layers))
    resized = {path: layer for path, layer in layers.items() if _is_resized(layer, stored, path)}
    for path, layer in resized.items():
        if any(map(is_dtensor, layer.parameters())):
            raise ValueError(f"{path}* is sharded; call resize_for_checkpoint before fully_shard")

    # Sizes alone would leave a layer without a valid pattern, so these are read whole.
    masked = [key for key in stored if key.startswith(prefix) and _is_masked(key, stored)]
    keys = [*masked, *(path + name for path in resized for name in _MATRIX_KEYS)]
    state: dict[str, Tensor] = {
        key: torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="cpu")
        for key in keys
        if key in stored
    }
    if state:
        dcp.load(state, storage_reader=reader, no_dist=True)
    matrices = {path: x for path, x in resized.items() if isinstance(x, MatrixModule)}
    for path, matrix in matrices.items():
        matrix.checked_pattern(state, path)
    model = _take_sparse_layers(model, state, stored, prefix)
    for path, matrix in matrices.items():
        _load_matrix(matrix, state, path)
    if masked:
        _take_masks(model, state, prefix)
        model.load_state_dict({key.removeprefix(prefix): state[key] for key in masked}, False)
        _apply_masks(model)
    return model

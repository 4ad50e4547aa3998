"""What `SparseLinear` and `SparseParameter` share: a matrix as one parameter and some buffers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from typing_extensions import Self

from paddle_ops._core.checks import check_floats, check_integers, check_shape
from paddle_ops._core.modes import is_plain
from paddle_ops._core.torch_private import set_static_parameter_sizes
from paddle_ops.segments.convert import Coordinates, compressed
from paddle_ops.segments.layout import Segments
from paddle_ops.sparse.held import DAMAGED, PatternBuffers, checksum_of, retire, settle, trusted
from paddle_ops.sparse.pattern import checked_order, compressed_pattern

PATTERN_KEYS = ("indptr", "indices", "order", "shape")
BUFFER_KEYS = (*PATTERN_KEYS, "checksum")


class MatrixModule(torch.nn.Module):
    """Any tool may write into the buffers, so they are only read through sparse/held.py."""

    values: Any  # A Parameter, or None for a pattern alone.
    indptr: Tensor
    indices: Tensor
    order: Tensor
    shape: Tensor
    checksum: Tensor

    @property
    def matrix_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _hold(self, pattern: Segments, values: Tensor | None, requires_grad: bool = True) -> None:
        copy = None if values is None else Parameter(values.detach().clone(), requires_grad)
        self.register_parameter("values", copy)
        if pattern.transposed:
            rows, columns = Coordinates(pattern).apply()
            pattern = compressed(rows, columns, pattern.shape)
        for name, buffer in self._buffers_for(pattern, copy).items():
            self.register_buffer(name, buffer)
        self.settle()

    def pattern_buffers(self) -> PatternBuffers:
        held: Any = self._buffers  # Through __getattr__, they take a tenth of a small call.
        lists = held["indptr"], held["indices"], held["order"]
        return PatternBuffers(*lists, held["checksum"], self.matrix_shape[1])

    def _pattern(self, wants_transpose: bool = False) -> tuple[Segments, Tensor | None]:
        if is_dynamo_compiling():
            # Blocks that differ only in their number of entries can then share one graph.
            were_static = set_static_parameter_sizes(False)
            for x in (self.values, self.indices, self.order):
                if x is not None:
                    x.dim()  # Dynamo decides when it first looks at a tensor.
            set_static_parameter_sizes(were_static)
        return trusted(self.pattern_buffers(), wants_transpose)

    def settle(self) -> None:
        """Repairs averaged buffers before anything copies them, and takes note of new ones."""
        settle(self.pattern_buffers())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.settle()
        super()._apply(fn, recurse)
        self.settle()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.settle()

    def _save_to_state_dict(self, *args: Any) -> None:
        self.settle()
        if is_plain(self.shape):  # An average can truncate these too.
            with torch.inference_mode(self.shape.is_inference()):
                for stored, size in zip(self.shape, self.matrix_shape):
                    stored.fill_(size)
        super()._save_to_state_dict(*args)

    def _buffers_for(self, pattern: Segments, like: Tensor | None) -> dict[str, Tensor]:
        like = pattern.offsets if like is None else like
        no_order = pattern.offsets.new_empty(0, dtype=torch.int32)
        order = no_order if pattern.order is None else pattern.order
        shape = pattern.offsets.new_tensor(self.matrix_shape)
        tensors: Any = *pattern[:2], order, shape, checksum_of(pattern)
        # A layer that is loaded under inference mode must still be able to train.
        with torch.inference_mode(like.is_inference()):
            return {key: x.to(like.device, copy=True) for key, x in zip(BUFFER_KEYS, tensors)}

    def replace_pattern(self, pattern: Segments, assigned: Tensor | None = None) -> None:
        """Takes a checked CSR pattern. The caller then fills the values, or has them `assigned`."""
        like = self._parameters.get(self._values_key()) if assigned is None else assigned
        buffers = self._buffers_for(pattern, self.indptr if like is None else like)
        pairs = [(getattr(self, name), buffer) for name, buffer in buffers.items()]
        fits = assigned is None and all(_is_alike(old, new) for old, new in pairs)
        if not fits:
            retire(self.pattern_buffers())
            self._buffers.update(buffers)
        elif not all(torch.equal(old, new) for old, new in pairs):
            retire(self.pattern_buffers())
            # In place, since a CUDA graph goes on reading the buffers that it captured.
            with torch.inference_mode(self.indptr.is_inference()):
                for old, new in pairs:
                    old.copy_(new)
        self.settle()
        if self.values is not None and pattern.nnz != self.values.shape[0]:
            _resize(self.values, pattern.nnz)

    def _values_key(self) -> str:
        """`torch.nn.utils.prune` renames the parameter."""
        return "values_orig" if "values_orig" in self._parameters else "values"

    def checked_pattern(self, state: Mapping[str, Any], prefix: str) -> Segments:
        """Raises unless the checkpoint's part for this module can be loaded whole."""
        values_key, expected = self._values_key(), list(self.matrix_shape)
        needed = PATTERN_KEYS if self.values is None else (values_key, *PATTERN_KEYS)
        if missing := [prefix + key for key in needed if prefix + key not in state]:
            raise ValueError(f"the checkpoint has part of a sparse weight, but lacks {missing}")
        indptr, indices, order, shape = (state[prefix + key] for key in PATTERN_KEYS)
        check_integers(prefix + "shape", shape)
        if not shape.is_meta and shape.tolist() != expected:
            raise ValueError(f"{prefix}shape is {shape.tolist()}, expected {expected}")
        pattern = compressed_pattern(indptr, indices, expected, False)
        for key, parameter in self.named_parameters(recurse=False):
            if (name := prefix + key) in state:
                check_floats(name, state[name])
                if key == values_key:
                    check_shape(name, state[name], (pattern.nnz, *parameter.shape[1:]))
                if key != "values":  # Nothing else can be resized, not even a pruning mask.
                    check_shape(name, state[name], parameter.shape)
        if order.numel():
            pattern = pattern._replace(order=checked_order(order, pattern.nnz))
        if (name := prefix + "checksum") in state:
            _check_stored(name, state[name], pattern)
        return pattern

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        keys = [prefix + key for key in BUFFER_KEYS]
        # Of a tied layer's pattern, safetensors stores nothing but an empty `order`.
        stored = [key for key in keys if key in state_dict]
        if has_pattern := any(key != prefix + "order" or state_dict[key].numel() for key in stored):
            pattern, assigned = self.checked_pattern(state_dict, prefix), None
            if local_metadata.get("assign_to_params_buffers", False):
                assigned = state_dict.get(prefix + self._values_key(), pattern.offsets)
            self.replace_pattern(pattern, assigned)
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *rest)
        taken = keys if has_pattern else stored
        missing_keys[:] = [key for key in missing_keys if key not in taken]


def _check_stored(name: str, checksum: Tensor, pattern: Segments) -> None:
    check_integers(name, checksum, (0,))
    found = checksum_of(pattern)
    if not (checksum.is_meta or found.is_meta) and checksum.item() != found.item():
        raise ValueError(f"{DAMAGED} If you changed it on purpose, leave out {name}.")


def _is_alike(a: Tensor, b: Tensor) -> bool:
    kinds = [(x.device, x.shape, x.dtype, x.is_inference()) for x in (a, b)]
    return kinds[0] == kinds[1] and not a.is_meta


def _resize(parameter: Parameter, count: int) -> None:
    """Keeps the Parameter object, which optimizers hold."""
    with torch.inference_mode(parameter.is_inference()):
        resized = parameter.new_empty(count, *parameter.shape[1:])
        # A graph that is alive remembers the old shape, until a change of dtype makes it let go.
        interlude = resized.new_empty(0, dtype=torch.complex64)
    parameter.grad = None
    parameter.data = interlude
    parameter.data = resized

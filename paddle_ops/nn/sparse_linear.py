"""A linear layer with a sparse weight."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.checks import check_floats, check_integers, check_like, check_shape
from paddle_ops.nn.checksum import check_if_written, check_stored, checksum_of
from paddle_ops.nn.parameters import copy_parameter, optional_parameter, weight_and_bias
from paddle_ops.nn.sequence import check_width
from paddle_ops.segments.checked import jagged_parts
from paddle_ops.segments.convert import Coordinates, compressed
from paddle_ops.segments.layout import Segments
from paddle_ops.sequence.batch import Batch
from paddle_ops.sparse.linear import Linear
from paddle_ops.sparse.matrix import SparseMatrix, require_sparse, values_or_ones
from paddle_ops.sparse.pattern import checked_order, compressed_pattern

__all__ = ["SparseLinear"]

_PATTERN_KEYS = ("indptr", "indices", "order", "shape")
_BUFFER_KEYS = (*_PATTERN_KEYS, "checksum")


class SparseLinear(torch.nn.Module):
    """`x @ weight.T + bias`, from `[..., in_features]` to `[..., out_features]`.

    It copies `weight [out_features, in_features]`, and trains its stored entries as the parameter
    `values`, in their given order. The bias starts at zero. A checkpoint carries the pattern, and
    loading one replaces it, even with another number of entries; reload or rebuild the optimizer
    then. That is the way to change the pattern: never write into the layer's buffers. If torch's
    `AveragedModel` does, with `use_buffers=True`, the next call raises.

    >>> layer = SparseLinear(SparseMatrix.from_dense(torch.tensor([[2.0, 0.0, 1.0]])))
    >>> layer(torch.tensor([1.0, 5.0, 3.0])).tolist()
    [5.0]
    """

    indptr: Tensor
    indices: Tensor
    order: Tensor  # Empty if `values` is in the order of `indices`.
    shape: Tensor
    checksum: Tensor

    def __init__(self, weight: SparseMatrix | Tensor, bias: bool = True) -> None:
        super().__init__()
        weight = require_sparse("weight", weight)
        self.out_features, self.in_features = weight.shape
        values = values_or_ones(weight)
        check_floats("weight.values", values, (1,))
        self.values = Parameter(values.detach().clone())
        self.bias = optional_parameter(bias, (self.out_features,), values.device, values.dtype)
        pattern = weight.pattern
        if pattern.transposed:
            rows, columns = Coordinates(pattern).apply()
            pattern = compressed(rows, columns, pattern.shape)
        for name, buffer in self._buffers_for(pattern, self.values).items():
            self.register_buffer(name, buffer)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "SparseLinear":
        """Copies the bias and the non-zero weights of a pruned `Linear`.

        >>> linear = torch.nn.Linear(4, 4)
        >>> linear.weight.data *= torch.eye(4)
        >>> SparseLinear.from_linear(linear).weight.nnz
        4
        """
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        weight, bias = weight_and_bias(linear)
        layer = cls(SparseMatrix.from_dense(weight.detach()), bias is not None)
        layer.values.requires_grad_(weight.requires_grad)
        copy_parameter(layer.bias, bias)
        return layer

    @property
    def weight(self) -> SparseMatrix:
        return SparseMatrix(self._pattern(), self.values)

    def _pattern(self) -> Segments:
        buffers: Any = self._buffers  # Through __getattr__, they take a tenth of a small call.
        order = buffers["order"] if buffers["order"].shape[0] else None
        pattern = Segments(buffers["indptr"], buffers["indices"], order, self.in_features)
        check_if_written(buffers["checksum"], pattern)
        return pattern

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.layout == torch.jagged:
            check_width(x, self.in_features)
            batch = Batch(*jagged_parts("x", x), x)
            return batch.restore(self.forward(batch.rows))
        check_floats("x", x)
        check_width(x, self.in_features)
        x, values, bias = to_low_precision(x, self.values, self.bias)
        check_like("x", x, values)
        return Linear(values, x, bias, self._pattern()).apply()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"nnz={self.values.shape[0]}, bias={self.bias is not None}"
        )

    def _buffers_for(self, pattern: Segments, values: Tensor) -> dict[str, Tensor]:
        no_order = pattern.offsets.new_empty(0, dtype=torch.int32)
        shape = pattern.offsets.new_tensor([self.out_features, self.in_features])
        order = no_order if pattern.order is None else pattern.order
        tensors: Any = *pattern[:2], order, shape, checksum_of(pattern)
        # A layer that is loaded under inference mode must still be able to train.
        with torch.inference_mode(values.is_inference()):
            return {key: x.to(values.device, copy=True) for key, x in zip(_BUFFER_KEYS, tensors)}

    def _checked_pattern(self, state: dict[str, Any], prefix: str, values_key: str) -> Segments:
        """Raises unless the checkpoint's part for this layer can be loaded whole."""
        needed = [prefix + key for key in (values_key, *_PATTERN_KEYS)]
        if missing := [key for key in needed if key not in state]:
            raise ValueError(f"the checkpoint has part of a sparse weight, but lacks {missing}")
        indptr, indices, order, shape = (state[prefix + key] for key in _PATTERN_KEYS)
        expected = [self.out_features, self.in_features]
        check_integers(prefix + "shape", shape)
        if not shape.is_meta and shape.tolist() != expected:
            raise ValueError(f"{prefix}shape is {shape.tolist()}, expected {expected}")
        pattern = compressed_pattern(indptr, indices, expected, False)
        name, values = prefix + values_key, state[prefix + values_key]
        check_floats(name, values)
        check_shape(name, values, (pattern.nnz,))
        if values_key != "values":  # A pruning mask cannot be resized.
            check_shape(name, values, self.values.shape)
        if self.bias is not None and prefix + "bias" in state:
            check_shape(prefix + "bias", state[prefix + "bias"], self.bias.shape)
        if order.numel():
            pattern = pattern._replace(order=checked_order(order, pattern.nnz))
        if prefix + "checksum" in state:
            check_stored(prefix + "checksum", state[prefix + "checksum"], pattern)
        return pattern

    def _load_pattern(self, state: dict[str, Any], prefix: str, assigns: bool) -> None:
        values_key = "values_orig" if "values_orig" in self._parameters else "values"
        pattern = self._checked_pattern(state, prefix, values_key)
        values = state[prefix + values_key] if assigns else getattr(self, values_key)
        buffers = self._buffers_for(pattern, values)
        # A CUDA graph goes on reading the buffers that it captured, and their cached transpose.
        if all(_is_same(buffer, getattr(self, name)) for name, buffer in buffers.items()):
            return
        # An autograd graph that is alive must not send the old pattern's gradient to new values.
        torch.autograd.graph.increment_version(self.indptr)
        self._buffers.update(buffers)
        if pattern.nnz != self.values.shape[0]:
            _resize(self.values, pattern.nnz)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        keys = [prefix + key for key in _BUFFER_KEYS]
        if has_pattern := any(key in state_dict for key in keys):
            assigns = local_metadata.get("assign_to_params_buffers", False)
            self._load_pattern(state_dict, prefix, assigns)
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *rest)
        if has_pattern:
            missing_keys[:] = [key for key in missing_keys if key not in keys]


def _is_same(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.device, a.is_inference()) == (b.device, b.is_inference())
    return is_alike and not a.is_meta and torch.equal(a, b)


def _resize(parameter: Parameter, count: int) -> None:
    """Keeps the Parameter object, which optimizers hold."""
    with torch.inference_mode(parameter.is_inference()):
        resized = parameter.new_empty(count)
        # A graph that is alive remembers the old shape, until a change of dtype makes it let go.
        interlude = resized.new_empty(0, dtype=torch.complex64)
    parameter.grad = None
    parameter.data = interlude
    parameter.data = resized

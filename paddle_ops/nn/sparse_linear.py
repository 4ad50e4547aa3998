"""A linear layer with a sparse weight."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from paddle_ops._autocast import to_low_precision
from paddle_ops._checks import check_floats, check_integers, check_like, check_shape
from paddle_ops.nn.parameters import optional_parameter, weight_and_bias
from paddle_ops.nn.sequence import check_width
from paddle_ops.segments.convert import compress, coordinates
from paddle_ops.segments.layout import Segments
from paddle_ops.sequence.batch import pack
from paddle_ops.sparse.matrix import SparseMatrix, require_sparse, values_or_ones
from paddle_ops.sparse.pattern import checked_order, compressed_pattern
from paddle_ops.sparse.products import biased_spmm
from paddle_ops.sparse.transpose import transposed

_PATTERN_KEYS = ("indptr", "indices", "order", "shape")


class SparseLinear(torch.nn.Module):
    """`x @ weight.T + bias`, from `[..., in_features]` to `[..., out_features]`.

    It copies `weight [out_features, in_features]`, and trains its stored entries as the parameter
    `values`, in their given order. The bias starts at zero. A checkpoint carries the pattern, and
    loading one replaces it, even with another number of entries; reload or rebuild the optimizer
    then. That is the way to change the pattern: never write into the layer's buffers.

    >>> layer = SparseLinear(SparseMatrix.from_dense(torch.tensor([[2.0, 0.0, 1.0]])))
    >>> layer(torch.tensor([1.0, 5.0, 3.0])).tolist()
    [5.0]
    """

    indptr: Tensor
    indices: Tensor
    order: Tensor  # Empty if `values` is in the order of `indices`.
    shape: Tensor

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
            pattern = Segments(*compress(*coordinates(*pattern), self.out_features))
        self._set_pattern(pattern, values.device)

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
        with torch.no_grad():
            layer = cls(SparseMatrix.from_dense(weight), bias is not None)
            if layer.bias is not None and bias is not None:
                layer.bias.copy_(bias)
        return layer

    @property
    def weight(self) -> SparseMatrix:
        return SparseMatrix(self._pattern(), self.values)

    def _pattern(self) -> Segments:
        buffers: Any = self._buffers  # Through __getattr__, they take a tenth of a small call.
        order = buffers["order"] if buffers["order"].shape[0] else None
        return Segments(buffers["indptr"], buffers["indices"], order, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.layout == torch.jagged:
            batch = pack(x, None)
            return batch.restore(self.forward(batch.rows))
        check_floats("x", x)
        check_width(x, self.in_features)
        rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), self.in_features)
        rows, values, bias = to_low_precision(rows, self.values, self.bias)
        check_like("x", rows, values)
        out = biased_spmm(values, transposed(rows), bias, *self._pattern())
        return out if x.dim() == 2 else out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"nnz={self.values.shape[0]}, bias={self.bias is not None}"
        )

    def _set_pattern(self, pattern: Segments, device: torch.device) -> None:
        no_order = torch.empty(0, dtype=torch.int32)
        shape = torch.tensor([self.out_features, self.in_features])
        tensors: Any = *pattern[:2], no_order if pattern.order is None else pattern.order, shape
        for name, tensor in zip(_PATTERN_KEYS, tensors):
            self.register_buffer(name, tensor.to(device, copy=True))

    def _checked_pattern(self, state: dict[str, Any], prefix: str) -> Segments:
        """Raises unless the checkpoint's part for this layer can be loaded whole."""
        missing = [prefix + key for key in ("values", *_PATTERN_KEYS) if prefix + key not in state]
        if missing:
            raise ValueError(f"the checkpoint has part of a sparse weight, but lacks {missing}")
        indptr, indices, order, shape = (state[prefix + key] for key in _PATTERN_KEYS)
        expected = [self.out_features, self.in_features]
        check_integers(prefix + "shape", shape)
        if shape.tolist() != expected:
            raise ValueError(f"{prefix}shape is {shape.tolist()}, expected {expected}")
        pattern = compressed_pattern(indptr, indices, expected, False)
        check_floats(prefix + "values", state[prefix + "values"])
        check_shape(prefix + "values", state[prefix + "values"], (pattern.nnz,))
        if self.bias is not None and prefix + "bias" in state:
            check_shape(prefix + "bias", state[prefix + "bias"], self.bias.shape)
        return pattern._replace(order=checked_order(order, pattern.nnz) if order.numel() else None)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        if any(prefix + key in state_dict for key in _PATTERN_KEYS):
            pattern = self._checked_pattern(state_dict, prefix)
            # A graph that is still alive must not send the old pattern's gradient to new values.
            torch.autograd.graph.increment_version(self.indptr)
            assigns = local_metadata.get("assign_to_params_buffers", False)
            self._set_pattern(
                pattern, (state_dict[prefix + "values"] if assigns else self.values).device
            )
            state_dict = state_dict | {prefix + key: getattr(self, key) for key in _PATTERN_KEYS}
            if pattern.nnz != self.values.shape[0]:
                _resize(self.values, pattern.nnz)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


def _resize(parameter: Parameter, count: int) -> None:
    """Keeps the Parameter object, which optimizers hold."""
    resized = parameter.new_empty(count)
    parameter.grad = None
    # A graph that is still alive remembers the old shape, until a change of dtype makes it let go.
    parameter.data = resized.new_empty(0, dtype=torch.complex64)
    parameter.data = resized

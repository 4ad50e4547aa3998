"""A linear layer with a sparse weight."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.checks import check_floats, check_like, check_shape
from paddle_ops.nn.matrix_module import PATTERN_KEYS, MatrixModule
from paddle_ops.nn.parameters import copy_parameter, optional_parameter, weight_and_bias
from paddle_ops.nn.sequence import check_width
from paddle_ops.segments.checked import jagged_parts
from paddle_ops.sequence.batch import Batch
from paddle_ops.sparse.linear import Linear
from paddle_ops.sparse.matrix import SparseMatrix, require_sparse, values_or_ones

__all__ = ["SparseLinear"]


def is_gpt2_linear(layer: torch.nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`, a linear layer whose weight is `[in, out]`."""
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


class SparseLinear(MatrixModule):
    """`x @ weight.T + bias`, from `[..., in_features]` to `[..., out_features]`.

    It copies `weight [out_features, in_features]`, and trains its stored entries as the parameter
    `values`, in their given order. The bias starts at zero. A checkpoint carries the pattern, and
    loading one replaces it, even with another number of entries; reload or rebuild the optimizer
    then. The checkpoint of a pruned dense layer loads too.

    >>> layer = SparseLinear(SparseMatrix.from_dense(torch.tensor([[2.0, 0.0, 1.0]])))
    >>> layer(torch.tensor([1.0, 5.0, 3.0])).tolist()
    [5.0]
    """

    replaces_gpt2_linear = False  # Then its dense weight is stored as `[in, out]`.

    def __init__(self, weight: SparseMatrix | Tensor, bias: bool = True) -> None:
        super().__init__()
        weight = require_sparse("weight", weight)
        self.out_features, self.in_features = weight.shape
        values = values_or_ones(weight)
        check_floats("weight.values", values, (1,))
        self._hold(weight.pattern, values)
        self.bias = optional_parameter(bias, (self.out_features,), values.device, values.dtype)

    @classmethod
    def from_linear(cls, linear: torch.nn.Module) -> "SparseLinear":
        """Copies the bias and the non-zero weights of a pruned `Linear`, or of GPT-2's `Conv1D`.

        What was frozen stays frozen.

        >>> linear = torch.nn.Linear(4, 4)
        >>> linear.weight.data *= torch.eye(4)
        >>> SparseLinear.from_linear(linear).weight.nnz
        4
        """
        is_turned = is_gpt2_linear(linear)
        if not (is_turned or isinstance(linear, torch.nn.Linear)):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        weight, bias = weight_and_bias(linear)
        matrix = SparseMatrix.from_dense(weight.detach().T if is_turned else weight.detach())
        layer = cls(matrix, bias is not None).train(linear.training)
        layer.replaces_gpt2_linear = is_turned
        layer.values.requires_grad_(weight.requires_grad)
        copy_parameter(layer.bias, bias)
        return layer

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def weight(self) -> SparseMatrix:
        pattern, _ = self._pattern()
        return SparseMatrix(pattern, self.values)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.is_nested:
            return self._on_nested(x)
        check_floats("x", x)
        check_width(x, self.in_features)
        # An exported program seldom runs backward, and derives the transpose if it does.
        wants_transpose = x.requires_grad and torch.is_grad_enabled() and not is_exporting()
        pattern, transpose = self._pattern(wants_transpose)
        x, values, bias = to_low_precision(x, self.values, self.bias)
        check_like("x", x, values)
        return Linear(values, x, bias, pattern, transpose).apply()

    def _on_nested(self, x: Tensor) -> Tensor:
        if x.layout == torch.jagged:
            check_width(x, self.in_features)
            batch = Batch(*jagged_parts("x", x), x)
            return batch.restore(self.forward(batch.rows))
        parts = x.unbind()  # As TransformerEncoder makes them from a padded batch.
        results = self.forward(torch.cat(parts)).split([len(part) for part in parts])
        return torch.nested.as_nested_tensor(list(results))

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"nnz={self.values.shape[0]}, bias={self.bias is not None}"
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (name := prefix + "weight") in state_dict and prefix + "indices" not in state_dict:
            state_dict = dict(state_dict)
            dense = state_dict.pop(name).detach()
            check_shape(name, dense, self.matrix_shape[:: -1 if self.replaces_gpt2_linear else 1])
            source = SparseLinear(
                SparseMatrix.from_dense(dense.T if self.replaces_gpt2_linear else dense), bias=False
            )
            state_dict |= {prefix + key: getattr(source, key) for key in ("values", *PATTERN_KEYS)}
        super()._load_from_state_dict(state_dict, prefix, *rest)

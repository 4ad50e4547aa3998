"""A linear layer with a sparse weight."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.checks import check_floats, check_like, check_shape
from paddle_ops._core.torch_private import is_exporting
from paddle_ops.nn.matrix_module import BUFFER_KEYS, PATTERN_KEYS, MatrixModule
from paddle_ops.nn.parameters import (
    check_computes_like,
    copy_parameter,
    optional_parameter,
    pruned_names,
    weight_and_bias,
)
from paddle_ops.nn.pretrained import prepare_transformers
from paddle_ops.nn.sequence import check_width
from paddle_ops.segments.checked import jagged_parts
from paddle_ops.sequence.batch import Batch
from paddle_ops.sparse.linear import Linear
from paddle_ops.sparse.matrix import SparseMatrix, require_sparse, values_or_ones

__all__ = ["SparseLinear"]


def dense_class(layer: object) -> type | None:
    """`Linear`, or transformers' linear layer `Conv1D`, whose weight is `[in, out]`, or None."""
    if isinstance(layer, torch.nn.Linear):
        return torch.nn.Linear
    kinds = {(kind.__module__, kind.__name__): kind for kind in type(layer).__mro__}
    return kinds.get(("transformers.pytorch_utils", "Conv1D"))


def dense_kind(layer: object) -> str | None:
    return getattr(dense_class(layer), "__name__", None)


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

    replaces: str | None = None  # The `dense_kind` of the layer that it stands for.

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
        if (dense := dense_class(linear)) is None:
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        check_computes_like("linear", linear, dense)
        kind, (weight, bias) = dense.__name__, weight_and_bias(linear)
        matrix = SparseMatrix.from_dense(weight.detach().T if kind == "Conv1D" else weight.detach())
        layer = cls(matrix, bias is not None).train(linear.training)
        layer.stand_for(kind)
        layer.values.requires_grad_(weight.requires_grad)
        copy_parameter(layer.bias, bias)
        return layer

    def stand_for(self, kind: str | None) -> None:
        """From now on, dense weights are saved and loaded as a layer of this kind has them."""
        self.replaces = kind
        prepare_transformers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.replaces:
            prepare_transformers()

    def has_matrix_of(self, other: "SparseLinear") -> bool:
        """Whether the two could be tied with no change to either's results or training."""
        a, b = ((x.replaces, x.values.requires_grad, x.values.dtype) for x in (self, other))
        pairs = [(getattr(self, key), getattr(other, key)) for key in ("values", *PATTERN_KEYS)]
        return self is other or (a == b and all(torch.equal(*pair) for pair in pairs))

    def tie_to(self, other: "SparseLinear") -> "SparseLinear":
        for key in ("values", *BUFFER_KEYS):
            setattr(self, key, getattr(other, key))
        return self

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

    def _matrix_of(self, name: str, dense: Tensor) -> SparseMatrix:
        """A pattern that has not changed keeps its order, which an optimizer's state follows."""
        is_turned = self.replaces == "Conv1D"
        check_floats(name, dense, (2,))
        check_shape(name, dense, self.matrix_shape[::-1] if is_turned else self.matrix_shape)
        found = SparseMatrix.from_dense(dense.T if is_turned else dense)
        held = self.pattern_buffers()
        if found.nnz != held.indices.shape[0] or held.indices.is_meta or not held.is_whole():
            return found
        own = SparseMatrix(held.unchecked(), None).to(dense.device)
        cells = [r * self.in_features + c for r, c in (own.coordinates(), found.coordinates())]
        ranked, order = cells[0].sort()
        is_same = torch.equal(ranked, cells[1])
        return own.with_values(values_or_ones(found)[order.argsort()]) if is_same else found

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict = dict(state_dict)
        for key in ("weight", "bias"):  # As `torch.nn.utils.prune` stores a dense layer's.
            parts = f"{prefix}{key}_orig", f"{prefix}{key}_mask"
            if all(part in state_dict for part in parts) and key not in pruned_names(self):
                state_dict[prefix + key] = state_dict.pop(parts[0]) * state_dict.pop(parts[1])
        if (name := prefix + "weight") in state_dict and prefix + "indices" not in state_dict:
            source = SparseLinear(self._matrix_of(name, state_dict.pop(name).detach()), bias=False)
            state_dict |= {prefix + key: getattr(source, key) for key in ("values", *PATTERN_KEYS)}
        super()._load_from_state_dict(state_dict, prefix, *rest)

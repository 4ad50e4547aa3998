"""The operator behind `nn.SparseLinear`."""

import math
from typing import Any, ClassVar

from torch import Tensor

from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_last_derivative
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops.segments.layout import Pooling, Segments
from paddle_ops.segments.plans import for_entry, with_transpose
from paddle_ops.segments.reduce import column_sums
from paddle_ops.sparse.products import Spmm, is_vmapped
from paddle_ops.sparse.transpose import transposed

_linear, _tiled_gradients = entry("sparse_linear"), entry("tiled_linear_gradients")
_spmm_gradients, _transposed_copy = entry("spmm_gradients"), entry("transposed_copy")


def _samples(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@operator("sparse_linear")
class Linear(Operator):
    """`x @ pattern.T + bias` along the last dimension of `x`, rounded once."""

    values: Tensor
    x: Tensor
    bias: Tensor | None
    pattern: Segments
    transpose: Tensor | None = None  # For the gradient of `x`, if the pattern has no plan.

    linear_in = (("values", "bias"), ("x",))
    constants: ClassVar = {"bias": None}

    def run(self) -> Tensor:
        out = _linear(self.values, _samples(self.x), self.bias, *for_entry(self.pattern))
        return out.resize_(*self.x.shape[:-1], out.shape[1]) if self.x.dim() != 2 else out

    def fake(self) -> Tensor:
        return self.x.new_empty(*self.x.shape[:-1], self.pattern.shape[0])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        rows, needs, found = _samples(grad), saved.needs - {"bias"}, {}
        x = _samples(self.x) if "values" in needs else None
        if needs and is_last_derivative() and not is_vmapped(grad):
            values = self.values if "x" in needs else None
            call = LinearGradients(rows, values, x, self.pattern, self.transpose)
            found["values"], found["x"] = call.apply()
        elif needs:
            dense: Any = None if x is None else transposed(x)
            names = frozenset("dense" if name == "x" else name for name in needs)
            product = Spmm(self.values, dense, pattern=self.pattern)
            found = product.both_gradients(transposed(rows), names)
            found["x"] = transposed(found["dense"]) if "x" in needs else None
        if "x" in needs and grad.dim() != 2:
            found["x"] = found["x"].reshape(*grad.shape[:-1], self.pattern.shape[1])
        if "bias" in saved.needs:
            found["bias"] = column_sums(rows)
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return self.apply() if samples.only("x") else None

    def flops(self) -> int:
        return 2 * self.values.shape[0] * math.prod(self.x.shape[:-1])


@operator("sparse_linear_gradients", results=2)
class LinearGradients(Operator):
    """The gradient of `values` if `x` is given, and of `x` if `values` is. The other is empty."""

    grad: Tensor
    values: Tensor | None
    x: Tensor | None
    pattern: Segments
    transpose: Tensor | None

    def run(self) -> tuple[Tensor, Tensor]:
        grad, values, x = self.grad, self.values, self.x
        samples, wants_x = grad.shape[0], values is not None
        if self.transpose is None:
            pattern = for_entry(self.pattern, wants_x, samples)
        else:
            pattern = with_transpose(self.pattern, self.transpose)
        by_values, by_x = _tiled_gradients(grad, values, x, *pattern)
        if by_values is not None:
            return by_values, by_x
        dense, options = None if x is None else x.t(), (None, True, Pooling.SUM, wants_x)
        by_values, by_x = _spmm_gradients(grad.t(), values, dense, *options, *pattern)
        if wants_x and samples != 1:
            return by_values, _transposed_copy(by_x)
        return by_values, by_x.resize_(int(wants_x), self.pattern.shape[1])

    def fake(self) -> tuple[Tensor, Tensor]:
        entries = 0 if self.x is None else self.pattern.nnz
        samples = 0 if self.values is None else self.grad.shape[0]
        return self.grad.new_empty(entries), self.grad.new_empty(samples, self.pattern.shape[1])

    def flops(self) -> int:
        passes = (self.values is not None) + (self.x is not None)
        return passes * 2 * self.pattern.nnz * self.grad.shape[0]

"""The operator behind `nn.SparseLinear`."""

import math
from typing import Any, ClassVar

from torch import Tensor

from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, operator
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import for_entry
from paddle_ops.segments.reduce import column_sums
from paddle_ops.sparse.products import Spmm
from paddle_ops.sparse.transpose import transposed

_linear = entry("sparse_linear")


def _samples(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@operator("sparse_linear")
class Linear(Operator):
    """`x @ pattern.T + bias` along the last dimension of `x`, rounded once."""

    values: Tensor
    x: Tensor
    bias: Tensor | None
    pattern: Segments

    linear_in = (("values", "bias"), ("x",))
    constants: ClassVar = {"bias": None}

    def run(self) -> Tensor:
        out = _linear(self.values, _samples(self.x), self.bias, *for_entry(self.pattern))
        return out.resize_(*self.x.shape[:-1], out.shape[1]) if self.x.dim() != 2 else out

    def fake(self) -> Tensor:
        return self.x.new_empty(*self.x.shape[:-1], self.pattern.shape[0])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        rows, found = _samples(grad), {}
        needs = frozenset("dense" if name == "x" else name for name in saved.needs - {"bias"})
        if needs:
            dense: Any = transposed(_samples(self.x)) if "values" in needs else None
            product = Spmm(self.values, dense, pattern=self.pattern)
            found = product.both_gradients(transposed(rows), needs)
        if "dense" in needs:
            found["x"] = transposed(found["dense"]).reshape(*grad.shape[:-1], self.pattern.shape[1])
        if "bias" in saved.needs:
            found["bias"] = column_sums(rows)
        return found

    def fold(self, samples: Samples) -> Tensor | None:
        return self.apply() if samples.only("x") else None

    def flops(self) -> int:
        return 2 * self.values.shape[0] * math.prod(self.x.shape[:-1])

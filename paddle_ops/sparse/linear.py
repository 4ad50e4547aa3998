"""The operator behind `nn.SparseLinear`."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from paddle_ops._core.function import Function, Saved
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.strides import optional_array, row_major
from paddle_ops.segments.convert import by_rows
from paddle_ops.segments.layout import SEGMENTS, Segments, row_count
from paddle_ops.segments.reduce import column_sums
from paddle_ops.sparse.products import product_gradients
from paddle_ops.sparse.transpose import transposed

_linear_out = declare_kernel(
    "sparse_linear_out",
    "Tensor(a!) out, Tensor x, bool by_feature, Tensor offsets, Tensor indices, Tensor? order, "
    "Tensor values, Tensor? bias",
)


def _samples(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Linear(Function):
    """`x @ pattern.T + bias` along the last dimension of `x`, rounded once."""

    schema = f"sparse_linear(Tensor values, Tensor x, Tensor? bias, {SEGMENTS}) -> Tensor"
    linear_in = ((1,), (0, 2))
    constants: ClassVar = {2: None}

    @staticmethod
    def allocate(values: Tensor, x: Tensor, bias: Tensor | None, *pattern: Any) -> Tensor:
        *batch, _ = x.shape
        return x.new_empty(*batch, row_count(*pattern))

    @staticmethod
    def compute(out: Tensor, values: Tensor, x: Tensor, bias: Tensor | None, *pattern: Any) -> None:
        source = (x, False) if x.is_contiguous() else (row_major(_samples(x).t()), True)
        _linear_out(out, *source, *by_rows(*pattern), values.contiguous(), optional_array(bias))

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        values, x, _, *fields = saved.args
        needs, pattern, rows = saved.needs, Segments(*fields), _samples(grad)
        by_values = by_x = None
        if needs[0] or needs[1]:
            dense: Any = transposed(_samples(x)) if needs[0] else None
            by_values, by_x = product_gradients(
                needs, values, dense, transposed(rows), (None, True), False, pattern
            )
        if by_x is not None:
            by_x = transposed(by_x).reshape(*grad.shape[:-1], pattern.shape[1])
        return by_values, by_x, column_sums(rows) if needs[2] else None


sparse_linear = Operator(Linear)
sparse_linear.counts_flops(lambda values, x, *_: 2 * values[0] * math.prod(x[:-1]))

"""Every sequence operator beside its reference, both called as `f(x, offsets, *parameters)`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import paddle_ops as ops
from tests import reference
from tests.sequence.compare import assert_convolved
from tests.support import assert_near, assert_rounded_once, exact

EXACT_POOLINGS = ["sum", "max", "min", "first", "last"]
POOLINGS = [*EXACT_POOLINGS, "mean", "sqrt", "std", "logsumexp"]


class Case(NamedTuple):
    call: Callable
    reference: Callable
    parameter_shapes: Callable = lambda width: []
    compare: Callable = assert_rounded_once
    only_moves: bool = False
    keeps_rows: bool = True  # Whether the result has a row for each row of x.

    def inputs(self, total, width, **options):
        shapes = [(total, width), *self.parameter_shapes(width)]
        return [exact(*shape, **options) for shape in shapes]

    def on(self, offsets):
        """The operator and its reference as functions of x and the parameters."""
        return [lambda x, *rest, f=f: f(x, offsets, *rest) for f in (self.call, self.reference)]


def pooling(reduce):
    return Case(
        partial(ops.sequence_pool, reduce=reduce, pad_value=0.5),
        partial(reference.sequence_pool, reduce=reduce, fill=0.5),
        compare=assert_rounded_once if reduce in EXACT_POOLINGS else assert_near,
        only_moves=reduce in ("first", "last"),
        keeps_rows=False,
    )


def _expand_first(x, offsets):
    first = ops.sequence_pool(x, offsets, reduce="first")
    return ops.sequence_expand(first, x if offsets is None else offsets)


CASES = {
    "context_projection": Case(
        lambda x, o, p: ops.context_projection(x, o, context_length=4, padding_weight=p),
        lambda x, o, p: reference.context_projection(x, o, -2, 4, p),
        lambda width: [(3, width)],
    ),
    "position_encoding": Case(
        partial(ops.add_position_encoding, alpha=0.5, beta=2.0),
        partial(reference.position_encoding, alpha=0.5, beta=2.0),
        compare=assert_near,
    ),
    "sequence_conv": Case(
        lambda x, o, w, b, p: ops.sequence_conv(x, o, w, b, padding_weight=p),
        lambda x, o, w, b, p: reference.sequence_conv(x, o, w, b, -1, p),
        lambda width: [(3 * width, 3), (3,), (2, width)],
        compare=assert_convolved,
    ),
    "row_conv": Case(
        partial(ops.row_conv, context_start=-1),
        partial(reference.row_conv, start=-1),
        lambda width: [(3, width), (width,)],
    ),
    **{f"pool_{reduce}": pooling(reduce) for reduce in POOLINGS},
    "softmax": Case(ops.sequence_softmax, reference.sequence_softmax, compare=assert_near),
    "log_softmax": Case(
        ops.sequence_log_softmax, reference.sequence_log_softmax, compare=assert_near
    ),
    "reverse": Case(ops.sequence_reverse, reference.sequence_reverse, only_moves=True),
    "expand": Case(
        _expand_first,
        lambda x, o: reference.sequence_expand(reference.sequence_pool(x, o, "first"), o),
        only_moves=True,
    ),
    "pad": Case(
        lambda x, o: ops.sequence_pad(x, o, pad_value=-3)[0],
        lambda x, o: reference.sequence_pad(x, o, max([0, *o.diff().tolist()]), -3),
        only_moves=True,
        keeps_rows=False,
    ),
    "unpad": Case(
        lambda x, o: ops.sequence_unpad(*ops.sequence_pad(x, o, pad_value=float("nan")))[0],
        lambda x, o: x * 1,
        only_moves=True,
        keeps_rows=False,
    ),
}

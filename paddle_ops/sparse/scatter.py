"""Reduces rows by an index in any order, without atomics."""

import math

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from paddle_ops._core.checks import MAX_SIZE, as_int, check_device, check_floats, check_integers
from paddle_ops.segments.checked import checked_indices
from paddle_ops.segments.convert import Compress
from paddle_ops.segments.layout import Segments, poolings
from paddle_ops.segments.reduce import SegmentReduce
from paddle_ops.sequence.lengths import read_size
from paddle_ops.sequence.pool import check_correction, sequence_pool
from paddle_ops.sparse.products import reduce_products

_SUMS, _EXTREMES = poolings("sum", "mean", "sqrt"), poolings("max", "min")


def pool_groups(
    x: Tensor, offsets: Tensor, order: Tensor, reduce: str, correction: int = 0
) -> Tensor:
    """Row i of the result pools the rows `order[offsets[i]:offsets[i + 1]]` of `x`."""
    if reduce in _SUMS:
        groups = Segments(offsets, order=order)
        return SegmentReduce(x, pooling=_SUMS[reduce], segments=groups).apply()
    rows = x.reshape(x.shape[0], math.prod(x.shape[1:]))
    if reduce in _EXTREMES:
        pattern = Segments(offsets, order, None, x.shape[0])
        pooled = reduce_products(None, rows, _EXTREMES[reduce], pattern)
    else:
        pooled = sequence_pool(
            rows.index_select(0, order), offsets, reduce=reduce, correction=correction
        )
    return pooled.view(pooled.shape[0], *x.shape[1:])


def scatter(
    src: Tensor,
    index: Tensor,
    *,
    dim_size: int | None = None,
    reduce: str = "sum",
    correction: int = 0,
) -> Tensor:
    """Row i of the result reduces the rows of `src` whose `index` is i, in their given order.

    Args:
        src: `[E, ...]`.
        index: int64 or int32 `[E]`, in any order.
        dim_size: the result's rows; by default the largest index plus 1, which CUDA waits for.
        reduce: any reduction of `sequence_pool`. A row that no index names is zero.
        correction: "var" and "std" divide by the number of rows minus this.

    Returns:
        `[dim_size, ...]`.

    >>> scatter(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([2, 0, 2]), reduce="mean")
    tensor([2.0000, 0.0000, 2.5000])
    """
    check_floats("src", src)
    check_integers("index", index)
    check_device("index", index, src.device)
    if src.dim() == 0 or src.shape[0] != index.shape[0]:
        raise ValueError(
            f"src has shape {list(src.shape)}, "
            f"expected one row for each of the {index.shape[0]} entries of index"
        )
    check_correction(reduce, correction)
    waits = dim_size is None
    if dim_size is None:
        dim_size = read_size("dim_size", index.max().long() + 1) if index.shape[0] else 0
    size = as_int("dim_size", dim_size, 0)
    if statically_known_true(size > MAX_SIZE):
        raise ValueError(f"dim_size is {size}, but the limit is {MAX_SIZE}")
    index = checked_indices(index, size, "index", waits)
    offsets, _, order = Compress(index, index, size).apply()
    return pool_groups(src, offsets, order, reduce, correction)

"""Pooling each sequence into one row, spreading a row over a sequence, and softmax."""

from torch import Tensor

from paddle_ops._core.checks import as_float, as_int, check_shape, choose
from paddle_ops.segments.checked import check_offsets_form, checked_offsets, offsets_for_kernels
from paddle_ops.segments.layout import POOLINGS, Pooling, Segments
from paddle_ops.segments.reduce import SegmentExtreme, SegmentReduce, segment_broadcast
from paddle_ops.segments.softmax import SegmentSoftmax
from paddle_ops.sequence import statistics
from paddle_ops.sequence.batch import Batch, check_movable, moved, pack, pack_any
from paddle_ops.sequence.lengths import read_size
from paddle_ops.sequence.rearrange import as_fill, where_inside

# None marks those that are composed from the others.
REDUCTIONS: dict[str, int | None] = {**POOLINGS, "var": None, "std": None, "logsumexp": None}


def check_correction(reduce: str, correction: int) -> int:
    if as_int("correction", correction, 0) and reduce not in ("var", "std"):
        raise ValueError(f"correction is {correction}, but only 'var' and 'std' take one")
    return correction


def _pick(batch: Batch, pooling: int, pad_value: float) -> Tensor:
    fill, segments = as_fill(pad_value, batch.rows), Segments(batch.offsets)
    number = 0.0 if isinstance(fill, Tensor) else fill
    picked = moved(
        batch.rows,
        lambda rows: SegmentReduce(rows, pooling=pooling, fill=number, segments=segments).apply(),
    )
    if isinstance(fill, Tensor):
        return where_inside(batch.offsets.diff() > 0, picked, fill)
    return picked


def sequence_pool(
    x: Tensor,
    offsets: Tensor | None = None,
    *,
    reduce: str = "sum",
    pad_value: float = 0.0,
    correction: int = 0,
) -> Tensor:
    """Reduces each sequence to one row.

    Args:
        x: `[T, D]`, `[1, T, D]` or `[T]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged.
            "first" and "last" only move rows, so they take `[T, ...]` of any dtype.
        reduce: "sum", "mean", "sqrt" (the sum over the root of the length), "max", "min", "first",
            "last", "var", "std" or "logsumexp". NaN wins a "max" or "min", and a tie sends the
            gradient to the first row.
        pad_value: the result for an empty sequence.
        correction: "var" and "std" divide by the length minus this, and give `pad_value` unless
            that is positive. `torch.var` has 1 as its default.

    Returns:
        `[B, D]`, or `[B]`.

    >>> sequence_pool(torch.tensor([1.0, 2.0, 6.0]), torch.tensor([0, 2, 2, 3]), reduce="mean")
    tensor([1.5000, 0.0000, 6.0000])
    """
    pooling = choose("reduce", reduce, REDUCTIONS)
    if correction != 0:
        check_correction(reduce, correction)
    if pooling is not None and pooling >= Pooling.FIRST:
        return _pick(pack_any(x, offsets), pooling, pad_value)
    batch, fill = pack(x, offsets, scalars=True), as_float("pad_value", pad_value)
    if pooling is None:
        if reduce == "logsumexp":
            return statistics.log_sum_exp(batch.rows, batch.offsets, fill)
        return statistics.variance(batch.rows, batch.offsets, fill, correction, reduce == "std")
    if pooling >= Pooling.MAX:
        return SegmentExtreme(batch.rows, batch.offsets, pooling == Pooling.MIN, fill).apply()[0]
    segments = Segments(batch.offsets)
    return SegmentReduce(batch.rows, pooling=pooling, fill=fill, segments=segments).apply()


def sequence_expand(x: Tensor, offsets: Tensor, *, total: int | None = None) -> Tensor:
    """Repeats row i once for every row of sequence i.

    Args:
        x: `[B, ...]` of any dtype.
        offsets: `[B + 1]`; or a jagged or `[B, n, D', ...]` batch, whose form the result takes.
        total: `offsets[-1]`. Passing it spares CUDA a host sync.

    Returns:
        `[T, ...]`.

    >>> sequence_expand(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 2, 3]))
    tensor([1, 1, 3])
    """
    check_movable("x", x, 1)
    if isinstance(offsets, Tensor) and (offsets.is_nested or offsets.dim() >= 3):
        like = pack_any(offsets, None, "offsets")
        total = like.rows.shape[0] if total is None else total
        return like.restore(sequence_expand(x, like.offsets, total=total))
    check_offsets_form(offsets)
    check_shape("x", x, (offsets.shape[0] - 1, *x.shape[1:]))
    if total is None:
        total = read_size("total", offsets[-1])
        offsets = checked_offsets(offsets, total, "offsets")
    count = as_int("total", total, 0)
    segments = Segments(offsets_for_kernels(offsets, count, x.device))
    return moved(x, lambda rows: segment_broadcast(rows, count, segments))


def sequence_softmax(x: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Normalises each column over each sequence. A column of `-inf` gives zeros.

    Args:
        x: `[T, D]`, `[1, T, D]` or `[T]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged.

    Returns:
        A tensor of the shape and form of `x`.

    >>> sequence_softmax(torch.tensor([1e4, 1e4, 3.0]), torch.tensor([0, 2, 3]))
    tensor([0.5000, 0.5000, 1.0000])
    """
    batch = pack(x, offsets, scalars=True)
    return batch.restore(SegmentSoftmax(batch.rows, Segments(batch.offsets)).apply())


def sequence_log_softmax(x: Tensor, offsets: Tensor | None = None) -> Tensor:
    """The logarithm of `sequence_softmax`, exact also where that underflows.

    >>> sequence_log_softmax(torch.tensor([0.0, -1e4, 3.0]), torch.tensor([0, 2, 3])).tolist()
    [0.0, -10000.0, 0.0]
    """
    batch = pack(x, offsets, scalars=True)
    return batch.restore(statistics.log_softmax(batch.rows, batch.offsets))

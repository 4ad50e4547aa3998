"""Pooling each sequence into one row, spreading a row over a sequence, and softmax."""

from torch import Tensor

from paddle_ops._core.checks import as_float, as_int, check_floats, check_shape, choose
from paddle_ops.segments.checked import check_offsets_form, checked_offsets, offsets_for_kernels
from paddle_ops.segments.layout import POOLINGS, Pooling, Segments
from paddle_ops.segments.reduce import SegmentExtreme, SegmentReduce, segment_broadcast
from paddle_ops.segments.softmax import SegmentSoftmax
from paddle_ops.sequence.batch import pack
from paddle_ops.sequence.lengths import read_size


def sequence_pool(
    x: Tensor, offsets: Tensor | None = None, *, reduce: str = "sum", pad_value: float = 0.0
) -> Tensor:
    """Reduces each sequence to one row.

    Args:
        x: `[T, D]` or `[T]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged.
        reduce: "sum", "mean", "sqrt" (the sum over the root of the length), "max", "min", "first"
            or "last". NaN wins a "max" or "min", and a tie sends the gradient to the first row.
        pad_value: the result for an empty sequence.

    Returns:
        `[B, D]`, or `[B]`.

    >>> sequence_pool(torch.tensor([1.0, 2.0, 6.0]), torch.tensor([0, 2, 2, 3]), reduce="mean")
    tensor([1.5000, 0.0000, 6.0000])
    """
    batch = pack(x, offsets, scalars=True)
    pooling, fill = choose("reduce", reduce, POOLINGS), as_float("pad_value", pad_value)
    if pooling in (Pooling.MAX, Pooling.MIN):
        return SegmentExtreme(batch.rows, batch.offsets, pooling == Pooling.MIN, fill).apply()[0]
    segments = Segments(batch.offsets)
    return SegmentReduce(batch.rows, pooling=pooling, fill=fill, segments=segments).apply()


def sequence_expand(x: Tensor, offsets: Tensor, *, total: int | None = None) -> Tensor:
    """Repeats row i once for every row of sequence i.

    Args:
        x: `[B, D]` or `[B]`.
        offsets: `[B + 1]`; or a jagged or `[B, n, D']` batch, whose form the result then takes.
        total: `offsets[-1]`. Passing it spares CUDA a host sync.

    Returns:
        `[T, D]`, or `[T]`.

    >>> sequence_expand(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 2, 3]))
    tensor([1., 1., 3.])
    """
    check_floats("x", x, (1, 2))
    if isinstance(offsets, Tensor) and (offsets.is_nested or offsets.dim() == 3):
        like = pack(offsets, None, "offsets", scalars=True)
        total = like.rows.shape[0] if total is None else total
        return like.restore(sequence_expand(x, like.offsets, total=total))
    check_offsets_form(offsets)
    check_shape("x", x, (offsets.shape[0] - 1, *x.shape[1:]))
    if total is None:
        total = read_size("total", offsets[-1])
        offsets = checked_offsets(offsets, total, "offsets")
    total = as_int("total", total, 0)
    return segment_broadcast(x, total, Segments(offsets_for_kernels(offsets, total, x.device)))


def sequence_softmax(x: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Normalises each column over each sequence. A column of `-inf` gives zeros.

    Args:
        x: `[T, D]` or `[T]` with `offsets [B + 1]`, or `[B, n, D]`, or jagged.

    Returns:
        A tensor of the shape and form of `x`.

    >>> sequence_softmax(torch.tensor([1e4, 1e4, 3.0]), torch.tensor([0, 2, 3]))
    tensor([0.5000, 0.5000, 1.0000])
    """
    batch = pack(x, offsets, scalars=True)
    return batch.restore(SegmentSoftmax(batch.rows, Segments(batch.offsets)).apply())

"""torch's conv1d on each sequence of a packed batch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from paddle_ops._core.autocast import to_low_precision
from paddle_ops._core.checks import MAX_SIZE, as_int, check_floats, check_like, choose
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops.segments.checked import checked_offsets, offsets_for_kernels
from paddle_ops.segments.reduce import even_offsets
from paddle_ops.sequence.batch import Batch, pack
from paddle_ops.sequence.conv import SequenceConv
from paddle_ops.sequence.conv_routes import Taps
from paddle_ops.sequence.lengths import read_size
from paddle_ops.sequence.numbering import NumberRows
from paddle_ops.sequence.row_conv import RowConv

Padding = int | tuple[int] | tuple[int, int] | str

# Where position t of a sequence of n rows leads, once it is beyond the ends.
PADDING_MODES: dict[str, Any] = {
    "zeros": None,
    "reflect": lambda t, n: n - 1 - (t % (2 * n - 2).clamp(min=1) - n + 1).abs(),
    "replicate": lambda t, n: t.clamp(min=0).minimum(n - 1),
    "circular": lambda t, n: t % n,
}

_window_counts = entry("window_counts")


@operator("window_offsets", is_graph_safe=False)
class WindowOffsets(Operator):
    """The offsets of a convolution's result. A sequence needs `shortest` rows for one window."""

    offsets: Tensor
    entries: SymInt
    shortest: int
    stride: int
    waits: bool

    def run(self) -> Tensor:
        sizes = self.entries, self.shortest, self.stride
        return _window_counts(self.offsets.long(), *sizes, self.waits).cumsum_(0)

    def fake(self) -> Tensor:
        return self.offsets.new_empty(self.offsets.shape, dtype=torch.int64)


def as_size(name: str, value: Any, least: int = 1) -> int:
    """An int, or one in a tuple, as `torch.nn.Conv1d` keeps them."""
    is_wrapped = isinstance(value, tuple | list) and len(value) == 1
    size = as_int(name, value[0] if is_wrapped else value, least)
    if size > MAX_SIZE:
        raise ValueError(f"{name} is {size}, but the limit is {MAX_SIZE}")
    return size


class Steps(NamedTuple):
    """How a filter of `length` taps moves along a sequence that is padded on both sides."""

    length: int
    stride: int
    dilation: int
    left: int
    right: int

    @property
    def shortest(self) -> int:
        return (self.length - 1) * self.dilation + 1 - self.left - self.right

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and self.shortest == 1

    def windows_in(self, rows: int) -> int:
        return 0 if rows < max(self.shortest, 1) else (rows - self.shortest) // self.stride + 1


def make_steps(length: int, stride: Any, padding: Any, dilation: Any) -> Steps:
    stride, dilation = as_size("stride", stride), as_size("dilation", dilation)
    extent = as_size("the dilated kernel size", (length - 1) * dilation + 1) - 1
    if isinstance(padding, str):
        if padding == "same" and stride != 1:
            raise ValueError(f"padding is 'same', which needs a stride of 1, but that is {stride}")
        named = {
            "same": (extent // 2, extent - extent // 2),
            "valid": (0, 0),
            "causal": (extent, 0),
        }
        left, right = choose("padding", padding, named)
    elif isinstance(padding, tuple | list) and len(padding) == 2:
        left, right = as_size("padding", padding[0], 0), as_size("padding", padding[1], 0)
    else:
        left = right = as_size("padding", padding, 0)
    return Steps(length, stride, dilation, left, right)


def _with_edges(batch: Batch, rows: Tensor, steps: Steps, source: Any) -> tuple[Tensor, Tensor]:
    """Each sequence between copies of its own rows. An empty one gets none.

    To count the sequences that are not empty would wait for the GPU. So there is room for as many
    as there can be, and the rows left over go to the end, where no window reaches.
    """
    count, extra = batch.offsets.shape[0] - 1, steps.left + steps.right
    valid = checked_offsets(batch.offsets, rows.shape[0], "offsets", waits=False)
    total = rows.shape[0] + torch.sym_min(count, rows.shape[0]) * extra
    offsets = valid + (valid.diff(prepend=valid[:1]) > 0).cumsum(0) * extra
    offsets = torch.cat([offsets[:-1], valid.new_full((1,), total)])
    ids, positions = (NumberRows(offsets, total, flag).apply() for flag in (False, True))
    lengths = valid.diff()[ids]
    index = valid[ids] + source(positions - steps.left, lengths.clamp(min=1))
    return F.embedding(index, F.pad(rows, (0, 0, 0, 1))), offsets


def _result_cut(batch: Batch, given: Tensor | None, steps: Steps, total: Any) -> tuple[Tensor, int]:
    """The result's offsets, on the device of those that were given, and its number of rows."""
    if given is None and not batch.given.is_nested:
        count, length = batch.given.shape[0], steps.windows_in(batch.given.shape[1])
        if total is not None and as_int("total", total) != count * length:
            raise ValueError(f"total is {total}, expected {count * length}")
        return even_offsets(count, length, batch.rows.device), count * length
    offsets = WindowOffsets(
        batch.offsets if given is None else given,
        batch.rows.shape[0],
        steps.shortest,
        steps.stride,
        waits=total is None,
    ).apply()
    return offsets, read_size("total", offsets[-1]) if total is None else as_int("total", total, 0)


def packed_conv1d(
    x: Tensor,
    offsets: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    padding: Padding = 0,
    dilation: int = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    total: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Applies `torch.nn.functional.conv1d` to each sequence, with the channels as columns.

    An empty sequence, or one too short for the window, gives no rows.

    Args:
        x: `[T, C]` or `[1, T, C]` with `offsets [B + 1]`, or `[B, n, C]` or jagged with `None`.
        weight: `[M, C / groups, K]`, as in torch.
        bias: `[M]`.
        padding: an int, `(left, right)`, "same", "valid" or "causal".
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        total: the result's number of rows. Where lengths change, passing it or keeping `offsets`
            on the CPU spares CUDA a host sync.

    Returns:
        `y [T', M]` in the form of `x`, and its offsets on the device of `offsets`, or `None`.

    >>> x, offsets = torch.tensor([[1.0], [2.0], [3.0], [10.0], [20.0]]), torch.tensor([0, 3, 5])
    >>> y, cut = packed_conv1d(x, offsets, torch.ones(1, 1, 3), stride=2, padding=1)
    >>> y.flatten().tolist(), cut.tolist()
    ([3.0, 5.0, 30.0], [0, 2, 3])
    """
    batch, groups = pack(x, offsets), as_size("groups", groups)
    rows, weight, bias = to_low_precision(batch.rows, weight, bias)
    check_floats("weight", weight, (3,))
    check_like("weight", weight, rows)
    columns, inner, length = weight.shape
    if length == 0 or inner * groups != rows.shape[1] or columns % groups:
        raise ValueError(
            f"weight has shape {list(weight.shape)}, expected [M, C / groups, K] for x of width "
            f"C = {rows.shape[1]} in {groups} groups, with M a multiple of groups and K at least 1"
        )
    if bias is not None:
        check_like("bias", bias, rows, (columns,))
    steps = make_steps(int(length), stride, padding, dilation)
    source = choose("padding_mode", padding_mode, PADDING_MODES)

    cut, out_offsets, out_rows = offsets, None, rows.shape[0]
    if not steps.keeps_lengths:
        cut, out_rows = _result_cut(batch, offsets, steps, total)
        out_offsets = offsets_for_kernels(cut, out_rows, rows.device)
    elif total is not None and as_int("total", total) != out_rows:
        raise ValueError(f"total is {total}, expected {out_rows}, since no length changes")
    in_offsets, start = batch.offsets, -steps.left
    if source is not None:
        rows, in_offsets = _with_edges(batch, rows, steps, source)
        start, out_offsets = 0, batch.offsets if out_offsets is None else out_offsets

    if out_offsets is None and steps.dilation == 1 and inner == 1 and columns == groups:
        y = RowConv(rows, weight[:, 0].T, bias, in_offsets, start, steps.length).apply()
    else:
        taps = Taps(in_offsets, start, steps.length, out_offsets, *steps[1:3], groups)
        filters = weight.transpose(1, 2).flatten(1).T  # Its memory is as the libraries want it.
        y = SequenceConv(rows, None, filters, bias, *taps, out_rows).apply()

    if steps.keeps_lengths:
        return batch.restore(y), offsets
    if offsets is not None:
        return y if x.dim() == 2 else y[None], cut
    if x.is_nested:
        return torch.nested.nested_tensor_from_jagged(y, cut), None
    return y.view(x.shape[0], steps.windows_in(x.shape[1]), columns), None

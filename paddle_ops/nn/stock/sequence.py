"""The layers on sequences in stock operators, with the same calls and state dicts."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from paddle_ops._core.checks import accumulator_dtype
from paddle_ops.nn.parameters import as_parameter
from paddle_ops.nn.stock.segments import (
    by_row,
    lengths_of,
    maxima,
    number_rows,
    pack,
    sums,
    take,
    with_row,
)
from paddle_ops.sequence.batch import Batch
from paddle_ops.sequence.conv1d import PADDING_MODES, Steps
from paddle_ops.sequence.window import Window


class _Twin(torch.nn.Module):
    """Takes over a layer's settings and parameters."""

    SETTINGS: ClassVar[tuple[str, ...]] = ()
    PARAMETERS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        for name in self.SETTINGS:
            setattr(self, name, getattr(layer, name))
        for name in self.PARAMETERS:
            self.register_parameter(name, as_parameter(layer, name))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.SETTINGS)


def _read(batch: Batch, ids: Tensor, at: Tensor, edges: Tensor, beyond: Any) -> Tensor:
    """Positions `at [n, K]` of sequences `ids [n]`, or row `beyond` of `edges` outside them."""
    first, length = (take(x, ids)[:, None] for x in (batch.offsets, lengths_of(batch.offsets)))
    index = torch.where((at >= 0) & (at < length), first + at + edges.shape[0], beyond)
    return take(torch.cat([edges, batch.rows]), index)


def _zero_row(rows: Tensor) -> Tensor:
    return rows.new_zeros(1, rows.shape[1])


def _taps(batch: Batch, window: Window) -> tuple[Tensor, Tensor]:
    ids, positions = number_rows(batch.offsets, batch.rows.shape[0])
    return ids, positions[:, None] + window.start + torch.arange(window.length, device=ids.device)


def _windows(batch: Batch, window: Window, padding: Tensor | None) -> Tensor:
    """`[T, window.length, D]`."""
    ids, at = _taps(batch, window)
    if padding is None:
        return _read(batch, ids, at, _zero_row(batch.rows), 0)
    length = take(lengths_of(batch.offsets), ids)[:, None]
    return _read(batch, ids, at, padding, window.before + torch.where(at < 0, at, at - length))


class StockContextProjection(_Twin):
    SETTINGS = ("dim", "context_start", "context_length")
    PARAMETERS = ("padding_weight",)

    def forward(self: Any, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        batch, window = pack(x, offsets), Window(self.context_start, self.context_length)
        return batch.restore(_windows(batch, window, self.padding_weight).flatten(1))


class StockSequenceConv(_Twin):
    SETTINGS = ("in_features", "out_features", "context_start", "context_length")
    PARAMETERS = ("weight", "bias", "padding_weight")

    def forward(self: Any, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        batch, window = pack(x, offsets), Window(self.context_start, self.context_length)
        windows = _windows(batch, window, self.padding_weight).flatten(1)
        return batch.restore(F.linear(windows, self.weight.T, self.bias))


class StockRowConv(_Twin):
    SETTINGS = ("dim", "context_start", "context_length", "activation")
    PARAMETERS = ("weight", "bias")

    def forward(
        self: Any,
        x: Tensor,
        offsets: Tensor | None = None,
        *,
        initial_state: Tensor | None = None,
        return_final_state: bool = False,
    ) -> Any:
        batch, kept = pack(x, offsets), self.context_length - 1
        if (initial_state is not None or return_final_state) and self.context_start != -kept:
            raise ValueError(f"context_start is {self.context_start}, but a state needs {-kept}")

        def read(ids: Tensor, at: Tensor) -> Tensor:
            if initial_state is None:
                return _read(batch, ids, at, _zero_row(batch.rows), 0)
            return _read(
                batch, ids, at, initial_state.flatten(0, 1), (ids[:, None] + 1) * kept + at
            )

        windows = read(*_taps(batch, Window(self.context_start, self.context_length)))
        y = (windows * self.weight).sum(1)
        y = y if self.bias is None else y + self.bias
        y = batch.restore(F.silu(y) if self.activation else y)
        if not return_final_state:
            return y
        lengths = lengths_of(batch.offsets)
        last = lengths[:, None] - kept + torch.arange(kept, device=x.device)
        return y, read(torch.arange(lengths.shape[0], device=x.device), last)


def _window_counts(lengths: Tensor, steps: Steps) -> Tensor:
    """It divides no negative number, which ONNX would round up."""
    return (lengths - steps.shortest + steps.stride).clamp(min=0) // steps.stride * (lengths > 0)


class StockPackedConv1d(_Twin):
    SETTINGS = (
        *("in_channels", "out_channels", "kernel_size", "stride"),
        *("padding", "dilation", "groups", "padding_mode"),
    )
    PARAMETERS = ("weight", "bias")

    def forward(
        self: Any, x: Tensor, offsets: Tensor | None = None, *, total: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        batch = pack(x, offsets)
        steps = Steps(self.kernel_size, self.stride, self.dilation, *self.padding)
        if steps.keeps_lengths:
            y = self._convolve(batch, steps, batch.offsets, batch.rows.shape[0])
            return batch.restore(y), offsets
        cut = F.pad(_window_counts(lengths_of(batch.offsets), steps).cumsum(0), (1, 0))
        if offsets is None and not x.is_nested:
            # Through a tensor, since export simplifies arithmetic on sizes as if they exceeded 1.
            length: Any = _window_counts(cut.new_full((1,), x.shape[1]), steps).item()
            y = self._convolve(batch, steps, cut, x.shape[0] * length)
            return y.view(x.shape[0], length, y.shape[1]), None
        y = self._convolve(batch, steps, cut, cut[-1].item() if total is None else total)
        if offsets is None:
            return torch.nested.nested_tensor_from_jagged(y, cut), None
        return y if x.dim() == 2 else y[None], cut.to(offsets.device)

    def _convolve(self: Any, batch: Batch, steps: Steps, cut: Tensor, total: int) -> Tensor:
        ids, positions = number_rows(cut, total)
        taps = torch.arange(steps.length, device=ids.device) * steps.dilation - steps.left
        at = positions[:, None] * steps.stride + taps
        if source := PADDING_MODES[self.padding_mode]:
            at = source(at, take(lengths_of(batch.offsets), ids)[:, None])
        windows = _read(batch, ids, at, _zero_row(batch.rows), 0)
        if self.groups == 1:
            return F.linear(windows.flatten(1), self.weight.transpose(1, 2).flatten(1), self.bias)
        grouped = windows.unflatten(2, (self.groups, self.in_channels // self.groups))
        filters = self.weight.unflatten(0, (self.groups, self.out_channels // self.groups))
        y = grouped.permute(2, 0, 3, 1).flatten(2) @ filters.flatten(2).transpose(1, 2)
        y = y.transpose(0, 1).flatten(1)
        return y if self.bias is None else y + self.bias


class StockAddPositionEncoding(_Twin):
    SETTINGS = ("alpha", "beta", "base", "interleaved")

    def forward(
        self: Any, x: Tensor, offsets: Tensor | None = None, *, start: int | Tensor = 0
    ) -> Tensor:
        batch, half = pack(x, offsets), x.shape[-1] // 2
        ids, positions = number_rows(batch.offsets, batch.rows.shape[0])
        if isinstance(start, Tensor) and start.dim() == 1:
            start = take(start.to(x.device), ids)
        steps = half if self.interleaved else half - 1
        # In float32, the angle at position 10,000 would have three digits left.
        rates = [self.base ** -(k / steps if steps else 1.0) for k in range(half)]
        rate = torch.tensor(rates, dtype=torch.float64, device=x.device)
        turns = (positions + start).double()[:, None] * (rate / (2 * torch.pi))
        angles = (turns - turns.round()).to(accumulator_dtype(x.dtype)) * (2 * torch.pi)
        encoding = torch.stack([angles.sin(), angles.cos()], 2 if self.interleaved else 1)
        return batch.restore(
            (self.alpha * batch.rows + self.beta * encoding.flatten(1)).to(x.dtype)
        )


class StockSequencePool(_Twin):
    SETTINGS = ("reduce", "pad_value", "correction")

    def forward(self: Any, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        picks = self.reduce in ("first", "last")
        batch = Batch(x, offsets.long(), x) if picks and offsets is not None else pack(x, offsets)
        rows, lengths = batch.rows, lengths_of(batch.offsets)
        if picks:
            index = batch.offsets[:-1] if self.reduce == "first" else batch.offsets[1:] - 1
            return take(
                with_row(rows, self.pad_value), torch.where(lengths > 0, index, rows.shape[0])
            )
        ids, _ = number_rows(batch.offsets, rows.shape[0])
        pooled = self._pool(rows.to(accumulator_dtype(rows.dtype)), ids, by_row(lengths, rows))
        is_defined = by_row(lengths > self.correction, rows)
        return torch.where(is_defined, pooled, self.pad_value).to(rows.dtype)

    def _pool(self: Any, rows: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        count, sizes = lengths.shape[0], lengths.clamp(min=1).to(rows.dtype)
        if self.reduce in ("max", "min"):
            return maxima(rows, ids, count) if self.reduce == "max" else -maxima(-rows, ids, count)
        if self.reduce == "logsumexp":
            largest = maxima(rows.detach(), ids, count)
            shift = torch.where(largest.abs() == torch.inf, 0.0, largest)
            return shift + sums((rows - take(shift, ids)).exp(), ids, count).log()
        totals = sums(rows, ids, count)
        if self.reduce in ("sum", "sqrt"):
            return totals if self.reduce == "sum" else totals / sizes.sqrt()
        if self.reduce == "mean":
            return totals / sizes
        distances = rows - take(totals / sizes, ids)
        spread = sums(distances * distances, ids, count) / (sizes - self.correction).clamp(min=1)
        if self.reduce == "var":
            return spread
        return spread.where(spread != 0, 1).sqrt().where(spread != 0, 0)  # The slope at 0 is 0.

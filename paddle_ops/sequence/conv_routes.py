"""The arithmetic of a convolution over packed sequences, by one of three routes.

- `Direct` is our CPU kernel, which reads the rows where they lie.
- `Gaps` lays the sequences out as one, with zeros between them, for oneDNN or cuDNN.
- `Windows` copies a bounded tile of windows at a time for a matrix product, and serves any case.

Weights are `[length * columns of x per group, columns of the result]` throughout.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paddle_ops._core.autocast import cast_all
from paddle_ops._core.checks import HALVES, MAX_SIZE, accumulator_dtype
from paddle_ops._core.library import entry
from paddle_ops._core.torch_private import cpu_multiplies, is_any_autocast_enabled

TILE_ELEMENTS = 1 << 24  # Large enough to fill a GPU; in half precision it still fits an H100's L2.
SMALL_JOB = 1 << 24  # Products below which oneDNN's set-up outweighs its arithmetic.

_conv, _backward_weight = entry("sequence_conv"), entry("sequence_conv_backward_weight")
_insert_gaps, _remove_gaps = entry("insert_gaps"), entry("remove_gaps")
_windows = entry("conv_windows")


class Taps(NamedTuple):
    """Tap k of output t reads position `t * stride + start + k * dilation` of its sequence."""

    offsets: Tensor
    start: int
    length: int
    out_offsets: Tensor | None = None  # None if every sequence keeps its length.
    stride: int = 1
    dilation: int = 1
    groups: int = 1


class Route:
    def __init__(self, taps: Taps, in_rows: int, out_rows: int) -> None:
        self.taps, self.in_rows, self.out_rows = taps, in_rows, out_rows
        self.out_offsets = taps.offsets if taps.out_offsets is None else taps.out_offsets
        self.window = taps.start, taps.length, taps.stride, taps.dilation
        # The entries' `ConvArguments` after x and the padding.
        self.forwards = taps.offsets, self.out_offsets, out_rows, *self.window, False
        self.backwards = self.out_offsets, taps.offsets, in_rows, *self.window, True

    def arithmetic_dtype(self, x: Tensor) -> torch.dtype:
        """Half precision that a device cannot multiply goes through float32 copies."""
        return accumulator_dtype(x.dtype) if x.is_cpu and not cpu_multiplies(x.dtype) else x.dtype

    def run(self, method: str, x: Tensor, *others: Tensor | None) -> Tensor:
        """Calls `convolve`, `input_gradient` or `weight_gradient`, with a result like `x`."""
        if is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):
                return self.run(method, x, *others)
        dtype = self.arithmetic_dtype(x)
        if dtype is x.dtype:
            return getattr(self, method)(x, *others)
        return getattr(self, method)(*cast_all(dtype, x, *others)).to(x.dtype)

    def transposed(self, weight: Tensor) -> Tensor:
        """The weight that leads from the result's gradient to that of x."""
        length, groups = self.taps.length, self.taps.groups
        inner, outer = weight.shape[0] // length, weight.shape[1] // groups
        by_tap = weight.reshape(length, inner, groups, outer).permute(0, 3, 2, 1)
        return by_tap.reshape(length * outer, groups * inner)


class Direct(Route):
    def arithmetic_dtype(self, x: Tensor) -> torch.dtype:
        return accumulator_dtype(x.dtype)

    def convolve(self, x: Tensor, padding: Tensor | None, weight: Tensor, bias: Any) -> Tensor:
        return _conv(x, padding, *self.forwards, weight, bias)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return _conv(grad, None, *self.backwards, self.transposed(weight), None)

    def weight_gradient(self, x: Tensor, padding: Tensor | None, grad: Tensor) -> Tensor:
        return _backward_weight(x, padding, *self.forwards, grad)


class Windows(Route):
    def _tiles(self, x: Tensor, padding: Any, reading: Any) -> Iterator[tuple[slice, Tensor]]:
        """Ranges of rows, each with its windows as `[groups, rows, length * columns per group]`."""
        x = x if x.stride(1) == 1 else x.contiguous()  # Once, not for every tile.
        total, groups, length = reading[2], self.taps.groups, self.taps.length
        step, inner = max(1, TILE_ELEMENTS // max(length * x.shape[1], 1)), x.shape[1] // groups
        for first in range(0, max(total, 1), step):  # An empty tile still checks the offsets.
            count = min(step, total - first)
            tile = _windows(x, padding, *reading, first, count).view(count, length, groups, inner)
            yield slice(first, first + count), tile.permute(2, 0, 1, 3).flatten(2)

    def _by_group(self, x: Tensor) -> Tensor:
        groups = self.taps.groups
        return x.unflatten(1, (groups, x.shape[1] // groups)).transpose(0, 1)

    def _multiply(self, x: Tensor, padding: Any, reading: Any, weight: Tensor, bias: Any) -> Tensor:
        out = x.new_empty(reading[2], weight.shape[1])
        added = self._by_group(x.new_zeros(1, weight.shape[1]) if bias is None else bias[None])
        for rows, tile in self._tiles(x, padding, reading):
            self._by_group(out[rows]).copy_(torch.baddbmm(added, tile, self._by_group(weight)))
        return out

    def convolve(self, x: Tensor, padding: Tensor | None, weight: Tensor, bias: Any) -> Tensor:
        return self._multiply(x, padding, self.forwards, weight, bias)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self._multiply(grad, None, self.backwards, self.transposed(weight), None)

    def weight_gradient(self, x: Tensor, padding: Tensor | None, grad: Tensor) -> Tensor:
        rows, wide = self.taps.length * x.shape[1] // self.taps.groups, accumulator_dtype(x.dtype)
        total = x.new_zeros(rows, grad.shape[1], dtype=wide)
        for part, tile in self._tiles(x, padding, self.forwards):
            self._by_group(total).add_(tile.mT.to(wide) @ self._by_group(grad[part]).to(wide))
        return total.to(x.dtype)


def _image(rows: Tensor) -> Tensor:
    """`[1, C, 1, T]` with channels last, which both libraries read without a copy."""
    return rows[None, None].permute(0, 3, 1, 2)


def _rows(image: Tensor) -> Tensor:
    return image[0, :, 0].T


class Gaps(Route):
    def __init__(self, taps: Taps, in_rows: int, out_rows: int, has_padding: bool) -> None:
        super().__init__(taps, in_rows, out_rows)
        span, shared = (taps.length - 1) * taps.dilation + 1, 0
        if taps.out_offsets is None and not has_padding:
            # The zeros after one sequence are also those before the next.
            shared = max(0, min(-taps.start, taps.start + span - 1))
        self.gap = max(0, -((taps.stride + shared - span) // taps.stride))
        # The libraries plan anew for each shape, so sizes are rounded up, by 3% at most.
        outputs = max(1, out_rows + self.gap * (taps.offsets.shape[0] - 1))
        step = 1 << max(0, outputs.bit_length() - 6)
        self.outputs = -(-outputs // step) * step
        self.inputs = (self.outputs - 1) * taps.stride + span
        self.options = (1, taps.stride), (0, 0), (1, taps.dilation), False, (0, 0), taps.groups

    def fits(self, width: int) -> bool:
        """Whether memory stays linear in input plus output, and within the libraries' indices."""
        is_linear = self.inputs <= 4 * (self.in_rows + self.out_rows)
        return is_linear and self.inputs * width <= MAX_SIZE

    def _filters(self, weight: Tensor) -> Tensor:
        taps = weight.T.contiguous().view(weight.shape[1], 1, self.taps.length, -1)
        return taps.permute(0, 3, 1, 2)

    def _gapped_input(self, x: Tensor, padding: Tensor | None) -> Tensor:
        return _image(_insert_gaps(x, padding, *self.forwards, self.gap, self.inputs))

    def _backward(self, grad: Tensor, image: Tensor, filters: Tensor, which: int) -> Tensor:
        unchanged = self.out_offsets, self.out_offsets, self.out_rows, 0, 1, 1, 1, False
        gapped = _image(_insert_gaps(grad, None, *unchanged, self.gap, self.outputs))
        wanted = which == 0, which == 1, False
        backward = torch.ops.aten.convolution_backward.default
        return backward(gapped, image, filters, None, *self.options, wanted)[which]

    def convolve(self, x: Tensor, padding: Tensor | None, weight: Tensor, bias: Any) -> Tensor:
        image, filters = self._gapped_input(x, padding), self._filters(weight)
        bias = None if bias is None else bias.contiguous()
        result, cut = torch.convolution(image, filters, bias, *self.options), self.forwards[1:3]
        del image
        return _remove_gaps(_rows(result), *cut, *cut, 0, 1, 1, 1, self.gap)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        filters = self._filters(weight)
        unread = _image(grad.new_empty(self.inputs, filters.shape[1] * self.taps.groups))
        result = _rows(self._backward(grad, unread, filters, 0))
        del unread
        cuts = self.taps.offsets, self.in_rows, self.out_offsets, self.out_rows
        return _remove_gaps(result, *cuts, *self.window, self.gap)

    def weight_gradient(self, x: Tensor, padding: Tensor | None, grad: Tensor) -> Tensor:
        inner = x.shape[1] // self.taps.groups
        unread = self._filters(grad.new_empty(grad.shape[1], self.taps.length * inner).T)
        filters = self._backward(grad, self._gapped_input(x, padding), unread, 1)
        return filters[:, :, 0].permute(2, 1, 0).flatten(0, 1).contiguous()


def preferred_routes(x: Tensor, groups: int, products: int) -> tuple[type[Route], ...]:
    """The fastest route comes first. If it is `Gaps`, the second serves what does not fit."""
    if not x.is_cpu:
        has_library = torch.backends.cudnn.enabled and x.dtype is not torch.float64
        return (Gaps, Windows) if has_library else (Windows,)
    general = Direct if groups == 1 else Windows
    if groups == 1 and not (x.dtype in HALVES and cpu_multiplies(x.dtype)):
        return (general,)
    has_library = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    is_faster = has_library and x.dtype is not torch.float64 and products >= SMALL_JOB
    return (Gaps, general) if is_faster else (general,)


def choose_route(
    like: Tensor, taps: Taps, x_shape: Any, out_shape: Any, has_padding: bool = False
) -> Route:
    (in_rows, in_width), (out_rows, out_width) = x_shape, out_shape
    products = out_rows * out_width * taps.length * in_width // taps.groups
    routes = preferred_routes(like, taps.groups, products)
    if routes[0] is Gaps and products > 0:
        gaps = Gaps(taps, in_rows, out_rows, has_padding)
        if gaps.fits(max(in_width, out_width)):
            return gaps
    return routes[-1](taps, in_rows, out_rows)

"""The inputs of the checks, which hold the same numbers on every device and in every dtype."""

import zlib
from functools import cached_property

import torch
from torch import Tensor

from paddle_ops import SparseMatrix

# The lengths of the segments and the width of their rows. Between them they reach the kernels for
# single columns, for odd widths, for each number of vectors, and for segments reduced in parts.
LAYOUTS = {
    "short segments": ([1, 2, 3, 5, 9, 4] * 4, 64),
    "short segments of one column": ([1, 2, 3, 5, 9, 40] * 2, 1),
    "long segments": ([3, 2100, 1, 300], 8),
    "long segments of one column": ([2100, 0, 130], 1),
    "some empty segments": ([0, 0, 4, 0, 33, 1, 0], 7),
    "two columns": ([5, 0, 2], 2),
    "three columns": ([5, 0, 2], 3),
    "16 columns": ([5, 0, 2], 16),
    "32 columns": ([5, 0, 2], 32),
    "wide rows": ([6, 0, 19], 264),
    "only empty segments": ([0, 0], 8),
}
HEIGHT, HEADS, TAPS = 24, 2, 3


class Sample:
    """`count` segments of `total` entries: the sequences of a batch, or the rows of a pattern.

    Floating-point inputs are made when first read, and kept in `inputs`. `tested` is the device
    whose kernels are on trial, also for the reference, which runs on the CPU.
    """

    def __init__(self, layout: str, device: str, dtype: torch.dtype, tested: str) -> None:
        self.sizes, self.width = LAYOUTS[layout]
        self.device, self.dtype, self.tested = device, dtype, tested
        self.count, self.total, self.longest = len(self.sizes), sum(self.sizes), max(self.sizes)
        self.inputs: dict[str, Tensor] = {}

        lengths = torch.tensor(self.sizes)
        offsets = torch.tensor([0, *self.sizes]).cumsum(0)
        rows = torch.repeat_interleave(lengths)
        self.lengths, self.offsets, self.rows = (t.to(device) for t in (lengths, offsets, rows))
        self.positions = (torch.arange(self.total) - offsets[rows]).to(device)
        # Over half are 0, which makes a long segment of the transpose, and the last never occurs.
        self.ids = self._draw("ids", -HEIGHT, HEIGHT - 1, self.total).clamp(min=0).to(device)

        count, total, width = self.count, self.total, self.width
        self._shapes = {
            "x": (total, width),
            "even": (total, 2 * width),
            "windows": (total, TAPS * width),
            "padded": (count, self.longest, width),
            "pooled": (count, width),
            "table": (HEIGHT, width),
            "values": (total,),
            "padding": (TAPS - 1, width),
            "taps": (TAPS, width),
            "filters": (TAPS * width, HEIGHT),
            "per_column": (width,),
            "per_id": (HEIGHT,),
            "head_pooled": (count, HEADS, width),
            "head_table": (HEIGHT, HEADS, width),
            "head_values": (total, HEADS),
            "head_messages": (HEIGHT, HEADS, width),
            "head_weight": (HEADS, width),
            "state": (count, TAPS - 1, width),
        }

    def __getattr__(self, name: str) -> Tensor:
        if name not in self._shapes:
            raise AttributeError(name)
        return self.input(name, *self._shapes[name])

    @staticmethod
    def _draw(name: str, low: int, high: int, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randint(low, high, shape, generator=generator)

    def numbers(self, name: str, *shape: int) -> Tensor:
        """Multiples of 1/8 in [-1, 1], which every dtype holds exactly."""
        return (self._draw(name, -8, 9, *shape) / 8).to(self.device, self.dtype)

    def input(self, name: str, *shape: int) -> Tensor:
        """Numbers whose gradient is checked."""
        if name not in self.inputs:
            self.inputs[name] = self.numbers(name, *shape).requires_grad_()
        return self.inputs[name]

    @cached_property
    def pattern(self) -> SparseMatrix:
        return SparseMatrix.csr(self.offsets, self.ids, None, (self.count, HEIGHT))

    @property
    def matrix(self) -> SparseMatrix:
        return self.pattern.with_values(self.values)

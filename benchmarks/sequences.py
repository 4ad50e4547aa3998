"""Packed batches, with the index tensors that stock routes need."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST_SENTENCE = 160
Convolve = Callable[[Tensor], Tensor]


class Batch:
    """As many of `lengths` as fill `total` rows."""

    def __init__(self, lengths: np.ndarray, total: int, device: str) -> None:
        ends = np.cumsum(lengths)
        self.offsets = torch.tensor(np.r_[0, ends[ends < total], total], device=device)
        self.lengths = self.offsets.diff()
        self.total, self.count, self.longest = total, len(self.lengths), int(self.lengths.max())
        # For each row: its number, its sequence, its place there, and its place once padded.
        self.row = torch.arange(total, device=device)
        self.sequence = torch.repeat_interleave(self.lengths)
        self.position = self.row - self.offsets[self.sequence]
        self.padded_row = self.sequence * self.longest + self.position

    @property
    def is_equal(self) -> bool:
        return self.count * self.longest == self.total

    @property
    def can_pad(self) -> bool:
        """Beyond this much padding, a padded route only costs time and memory."""
        return self.count * self.longest <= 16 * self.total

    def pad(self, x: Tensor, fill: float) -> Tensor:
        """`[B, longest, ...]`, which is a view if the lengths are equal."""
        if not self.is_equal:
            blank = x.new_full((self.count * self.longest, *x.shape[1:]), fill)
            x = blank.index_copy_(0, self.padded_row, x)
        return x.unflatten(0, (self.count, self.longest))

    def unpad(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.is_equal else rows.index_select(0, self.padded_row)

    def bag(self, x: Tensor, mode: str) -> Tensor:
        return F.embedding_bag(self.row, x, self.offsets, mode=mode, include_last_offset=True)

    def window_index(self, length: int) -> Tensor:
        """The rows of `cat([x, padding])` that each row's centred window reads."""
        half = length // 2
        shift = torch.arange(length, device=self.row.device) - half
        at, size = self.position[:, None] + shift, self.lengths[self.sequence, None]
        inside = torch.where(at < size, self.row[:, None] + shift, self.total + half + at - size)
        return torch.where(at < 0, self.total + half + at, inside)

    def over_gaps(self, gap: int, stride: int = 1) -> Callable[[Tensor, Convolve], Tensor]:
        """Runs a convolution on one channels-last image, with zero rows after each sequence."""
        room = (self.lengths + gap + stride - 1) // stride * stride
        slots, end = (room.cumsum(0) - room)[self.sequence] + self.position, int(room.sum())
        wanted = slots[self.position % stride == 0] // stride

        def run(x: Tensor, convolve: Convolve) -> Tensor:
            spaced = x.new_zeros(end, x.shape[1]).index_copy_(0, slots, x)
            out = convolve(spaced[None, None].permute(0, 3, 1, 2))
            return F.embedding(wanted, out.permute(0, 2, 3, 1).flatten(0, 2))

        return run


def channels_last(filters: Tensor) -> Tensor:
    """A `conv1d` weight as a new `conv2d` parameter."""
    return filters.detach()[:, :, None].clone(memory_format=torch.channels_last).requires_grad_()


def sentences(total: int, device: str) -> Batch:
    lengths = np.random.default_rng(0).lognormal(2.8, 0.7, total).astype(int)
    return Batch(lengths.clip(1, LONGEST_SENTENCE), total, device)


def mixes(total: int, device: str) -> Iterator[tuple[str, Batch]]:
    rng = np.random.default_rng(0)
    yield "sentences", sentences(total, device)
    yield "very short", Batch(rng.integers(1, 4, total), total, device)
    yield "equal", Batch(np.full(total, 64), total, device)
    short = rng.integers(1, 16, total)
    short[total // 32] = total // 2
    yield "one huge", Batch(short, total, device)

"""The rows around each row that context projection and the convolutions read."""

from typing import NamedTuple

from torch import Tensor

from paddle_ops._core.checks import MAX_SIZE, as_int, check_like


class Window(NamedTuple):
    start: int
    length: int

    @property
    def before(self) -> int:
        return max(0, -self.start)

    @property
    def after(self) -> int:
        return max(0, self.start + self.length - 1)

    @property
    def padding_rows(self) -> int:
        return self.before + self.after

    def mirrored(self) -> "Window":
        """The same taps as the rows that they read see them, last tap first."""
        return Window(1 - self.start - self.length, self.length)

    def check_padding(self, padding: Tensor | None, rows: Tensor) -> None:
        if padding is not None:
            check_like("padding_weight", padding, rows, (self.padding_rows, rows.shape[1]))


def make_window(start: int | None, length: int) -> Window:
    """`start=None` centres the window."""
    length = as_int("context_length", length, least=1)
    if length > MAX_SIZE:
        raise ValueError(f"context_length is {length}, but the limit is {MAX_SIZE}")
    if start is None:
        return Window(-(length // 2), length)
    start = as_int("context_start", start)
    if not -MAX_SIZE <= start <= MAX_SIZE:
        raise ValueError(f"context_start is {start}, but the limit of its magnitude is {MAX_SIZE}")
    return Window(start, length)

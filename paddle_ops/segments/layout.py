"""How a list of entries is cut into segments, and how a segment can be pooled."""

from typing import NamedTuple

from torch import Tensor

from paddle_ops._core.schema import SymInt


class Pooling:
    """The numbers match `Pooling` in csrc/ops/pooling.h."""

    SUM, MEAN, SQRT, MAX, MIN, FIRST, LAST = range(7)


POOLINGS = {
    name.lower(): getattr(Pooling, name)
    for name in ("SUM", "MEAN", "SQRT", "MAX", "MIN", "FIRST", "LAST")
}


def poolings(*names: str) -> dict[str, int]:
    return {name: POOLINGS[name] for name in names}


class Segments(NamedTuple):
    """Sequence offsets, runs of equal ids, or, with `indices`, a sparse pattern.

    An operator's schema has these five fields in its place.
    """

    offsets: Tensor  # int64 [segments + 1]
    indices: Tensor | None = None  # int32 [entries], each below `minor`
    order: Tensor | None = None  # int32 [entries]: where each stands in the caller's order
    minor: SymInt = 0
    transposed: bool = False  # Whether the rows are what `indices` names, as in CSC.

    @property
    def shape(self) -> tuple[int, int]:
        major = self.offsets.shape[0] - 1
        return (self.minor, major) if self.transposed else (major, self.minor)

    @property
    def nnz(self) -> int:
        assert self.indices is not None
        return self.indices.shape[0]

    def t(self) -> "Segments":
        return Segments(self.offsets, self.indices, self.order, self.minor, not self.transposed)

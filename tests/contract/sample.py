"""The inputs that the rows of the table ask for by name."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import torch

from paddle_ops import SparseMatrix, nn
from tests.support import CHUNK, offsets_of

TAPS, HEADS = 3, 2

# For B sequences with T rows of width D in all. As a matrix, that is B rows with T entries among
# N columns; as bags or SelectedRows, T ids below N.
OPERAND_SHAPES = {
    "x": lambda s: (s.total, s.width),
    "even": lambda s: (s.total, 2 * s.width),
    "windows": lambda s: (s.total, TAPS * s.width),
    "padded": lambda s: (s.count, s.longest, s.width),
    "pooled": lambda s: (s.count, s.width),
    "padding": lambda s: (TAPS - 1, s.width),
    "filters": lambda s: (TAPS * s.width, s.height),
    "taps": lambda s: (TAPS, s.width),
    "per_column": lambda s: (s.width,),
    "per_id": lambda s: (s.height,),
    "values": lambda s: (s.total,),
    "table": lambda s: (s.height, s.width),
    "table_t": lambda s: (s.width, s.height),
    "head_values": lambda s: (s.total, HEADS),
    "head_pooled": lambda s: (s.count, HEADS, s.width),
    "head_table": lambda s: (s.height, HEADS, s.width),
    "kept": lambda s: (len(s.kept_cells[0]),),
}

# Further inputs by name, as functions of a sample. Each family of rows may add its own to both.
OTHER_INPUTS = {}
# For entries that no row reaches: by name, a function from a sample to a list of valid calls.
ENTRY_CALLS = {}
# Entries' integer arguments that size a result, so that a huge one is legal and takes all memory.
SIZE_ARGUMENTS = {"minor", "height", "length", "start"}
# Entries' integer tensors that are copied or compared, but never used as addresses.
HARMLESS_INTEGERS = {"winners", "columns", "labels"}


@dataclass(frozen=True)
class Sample:
    """Equal samples hold equal numbers, whatever their dtype and device."""

    sizes: tuple[int, ...] = (3, 0, 5, 1, 2)
    width: int = 4
    height: int = 7
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    exact: bool = False  # Multiples of 1/8, whose sums and products do not round in float32.
    seed: int = 0

    def __getitem__(self, name):
        if name in OPERAND_SHAPES:
            return self.floats(name, OPERAND_SHAPES[name](self))
        value = getattr(self, name)
        return value.to(self.device) if isinstance(value, torch.Tensor | torch.nn.Module) else value

    def __getattr__(self, name):
        if name not in OTHER_INPUTS:
            raise AttributeError(name)
        return OTHER_INPUTS[name](self)

    def _generator(self, name):
        return torch.Generator().manual_seed(zlib.crc32(f"{name} {self.seed}".encode()))

    def _integers(self, name, limit, shape):
        return torch.randint(max(limit, 1), shape, generator=self._generator(name))

    def floats(self, name, shape):
        if self.exact:
            return ((self._integers(name, 33, shape) - 16) / 8).to(self.device, self.dtype)
        return torch.randn(shape, generator=self._generator(name)).to(self.device, self.dtype)

    count = property(lambda s: len(s.sizes))
    total = property(lambda s: sum(s.sizes))
    longest = property(lambda s: max(s.sizes, default=0))
    lengths = property(lambda s: torch.tensor(s.sizes, dtype=torch.int64))
    offsets = property(lambda s: offsets_of(s.sizes))
    even_offsets = property(lambda s: offsets_of([s.longest] * s.count))
    starts = property(lambda s: s._integers("starts", 1000, (s.count,)))
    ids = property(lambda s: s._integers("ids", s.height, (s.total,)))
    rows = property(lambda s: torch.repeat_interleave(s.lengths))
    shuffled = property(lambda s: s.rows[torch.randperm(s.total, generator=s._generator("rows"))])

    # Cached, so that all users of a sample share one pattern.
    @cached_property
    def csr(self):
        return SparseMatrix.csr(self["offsets"], self["ids"], None, (self.count, self.height))

    @cached_property
    def coo(self):
        return SparseMatrix.coo(self["shuffled"], self["ids"], None, (self.count, self.height))

    @property
    def kept_cells(self):
        """The rows and columns that a pruned `[N, D]` weight keeps, column by column."""
        cells = torch.arange(0, self.height * self.width, 3)
        return cells % max(self.height, 1), cells // max(self.height, 1)

    projection_layer = property(lambda s: nn.ContextProjection(s.width, TAPS, -2, True))
    encoding_layer = property(lambda s: nn.AddPositionEncoding(0.5, 2.0))
    pool_layer = property(lambda s: nn.SequencePool("min", 1.5))
    conv_layer = property(lambda s: nn.SequenceConv(s.width, s.height, TAPS))
    row_conv_layer = property(lambda s: nn.RowConv(s.width, TAPS))
    bag_layer = property(lambda s: nn.EmbeddingBag(s.height, s.width, mode="mean"))
    linear_layer = property(
        lambda s: nn.SparseLinear(SparseMatrix.coo(*s.kept_cells, None, (s.height, s.width)))
    )


# Segments of several chunks, and enough work for every kernel to use several threads.
LARGE = Sample(
    (2 * CHUNK + 370, 0, 1, CHUNK + 18, *range(40)), width=40, height=60, dtype=torch.float32
)

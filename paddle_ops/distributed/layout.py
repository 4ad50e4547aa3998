"""Which rank holds which rows of a sharded parameter.

Dealing out single rows would balance any ids, but torch.distributed.checkpoint stores runs of
consecutive rows. So each table is cut into stripes, and each stripe into one run per rank. Ids that
are numbered by frequency or by age crowd at a table's ends, so stripes are short there, and double
toward the middle up to a limit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

_SHORTEST_RUN = 8
_STRIPES_OF_FULL_LENGTH = 32


def _stripes(heights: Sequence[int], ranks: int) -> Iterator[range]:
    for first, height in zip(accumulate(heights, initial=0), heights):
        longest, done = -(-height // _STRIPES_OF_FULL_LENGTH), 0
        while done < height:
            left = height - done
            length = min(max(min(done, left // 2, longest), _SHORTEST_RUN * ranks), left)
            yield range(first + done, first + done + length)
            done += length


def _deal(heights: Sequence[int], ranks: int) -> list[list[range]]:
    """Each rank's runs of rows, in rising order, for tables that lie one after the other."""
    runs: list[list[range]] = [[] for _ in range(ranks)]
    dealt = 0
    for number, stripe in enumerate(_stripes(heights, ranks)):
        # The earlier runs of a stripe are the busier ones, so the order turns and reverses.
        order = [(number // 2 + i) % ranks for i in range(ranks)][:: -1 if number % 2 else 1]
        start, (length, left_over) = stripe.start, divmod(len(stripe), ranks)
        for rank in order:
            stop = start + length + ((rank - dealt) % ranks < left_over)
            if stop > start:
                runs[rank].append(range(start, stop))
            start = stop
        dealt += len(stripe)
    return runs


@dataclass(frozen=True)
class Layout:
    """The rows of a parameter that joins tables of these `heights`, as `rank` sees them."""

    heights: tuple[int, ...]
    ranks: int
    rank: int

    @cached_property
    def height(self) -> int:
        return sum(self.heights)

    @cached_property
    def runs_by_rank(self) -> list[list[range]]:
        return _deal(self.heights, self.ranks)

    @cached_property
    def sizes(self) -> list[int]:
        """How many rows each rank holds."""
        return [sum(map(len, runs)) for runs in self.runs_by_rank]

    @property
    def runs(self) -> list[range]:
        return self.runs_by_rank[self.rank]

    @cached_property
    def slices_by_start(self) -> dict[int, slice]:
        """Where each of this rank's runs lies in its part."""
        pairs = zip(self.runs, accumulate(map(len, self.runs), initial=0))
        return {0: slice(0)} | {run.start: slice(at, at + len(run)) for run, at in pairs}

    def split(self, part: Tensor, rank: int) -> Iterator[tuple[range, Tensor]]:
        """Each run of a rank, with the view of that rank's part which holds it."""
        runs = self.runs_by_rank[rank]
        return zip(runs, part.split([len(run) for run in runs]) if runs else ())

    def take(self, whole: Tensor, rank: int) -> Tensor:
        """A copy of a rank's rows."""
        pieces = [whole[run.start : run.stop] for run in self.runs_by_rank[rank]]
        return torch.cat([whole[:0], *pieces])


class Router:
    """Turns rows into places: their positions in all ranks' parts, laid end to end."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        runs = [run for of_rank in layout.runs_by_rank for run in of_rank]
        places = accumulate(map(len, runs), initial=0)
        pairs = sorted((run.start, place - run.start) for run, place in zip(runs, places))
        table = torch.tensor(pairs, dtype=torch.int64, device=device).view(-1, 2)
        self._starts, self._shifts = table.T.contiguous()
        firsts = list(accumulate(layout.sizes, initial=0))
        self.first_place, self._bounds = firsts[layout.rank], torch.tensor(firsts, device=device)

    def places(self, rows: Tensor) -> Tensor:
        return rows + self._shifts[torch.searchsorted(self._starts, rows, right=True) - 1]

    def counts_by_rank(self, sorted_places: Tensor) -> list[int]:
        return torch.searchsorted(sorted_places, self._bounds).diff().tolist()

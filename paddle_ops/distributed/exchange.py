"""Collectives that end in an error on every rank, rather than in a hang, when one rank fails."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Exchange:
    """The collectives of one call. Ranks first compare notes, so all go on or all raise."""

    group: dist.ProcessGroup | None
    tensors: Sequence[Tensor]  # What this rank brings, if anything.
    slots: int  # How many counts each rank reports.

    def __post_init__(self) -> None:
        self.size = dist.get_world_size(self.group)
        if self.size < 1:
            raise ValueError("this process is not a member of group")
        pairs = dist.get_backend_config(self.group).split(",")
        self.backends = dict(pair.split(":") for pair in pairs)
        # Notes must take the same backend on every rank, wherever a rank's own tensors are.
        kind = "cpu" if "cpu" in self.backends else next(iter(self.backends))
        self.device = next((x.device for x in self.tensors if x.device.type == kind), kind)

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    def backend_for(self, x: Tensor) -> str:
        if x.device.type not in self.backends:
            raise ValueError(f"got a tensor on {x.device}, but group serves {list(self.backends)}")
        return self.backends[x.device.type]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error in this block reaches the other ranks in their call of `agree`."""
        try:
            yield
        except Exception as error:
            zeros = [[0] * self.size] * self.slots
            self._compare(f"{type(error).__name__}: {error}", zeros, failed=True)
            raise

    def agree(self, description: str, counts: Sequence[int] = ()) -> list[tuple[int, ...]]:
        """Returns each slot's counts by rank, once all ranks have given the same description."""
        return self.trade(description, [[count] * self.size for count in counts])

    def trade(self, description: str, counts: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        """Like `agree`, but each slot has a count of its own for each rank."""
        counts_by_slot, error = self._compare(description, counts, failed=False)
        if error is not None:
            raise error
        return counts_by_slot

    def _compare(
        self, text: str, counts: Sequence[Sequence[int]], failed: bool
    ) -> tuple[list[tuple[int, ...]], Exception | None]:
        data = text.encode()
        heading, ones = (failed, len(data), zlib.crc32(data)), [1] * self.size
        own = [[*heading, *(slot[rank] for slot in counts)] for rank in range(self.size)]
        # Every rank hears from every other directly, so all notice at once if one has died.
        notes = self.all_to_all(torch.tensor(own, device=self.device), ones, ones).tolist()
        failures, lengths, checksums, *counts_by_slot = zip(*notes)
        if not any(failures) and len(set(checksums)) == 1:
            return counts_by_slot, None
        parts = self.gather(torch.tensor([*data], dtype=torch.uint8, device=self.device), lengths)
        texts = [f"rank {i} has {bytes(part.tolist()).decode()}" for i, part in enumerate(parts)]
        if any(failures):
            return [], RuntimeError(f"another process failed: {texts[failures.index(1)]}")
        other = next(i for i, checksum in enumerate(checksums) if checksum != checksums[0])
        return [], ValueError(f"the ranks differ: {texts[0]}, but {texts[other]}")

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends the next `sent[r]` rows to each rank `r`, and joins the `received[r]` from each."""
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), list(received), list(sent), self.group)
        return result

    def gather(self, local: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's tensor. They travel padded, since gloo gathers equal sizes only."""
        padded = local.new_zeros((max(counts), *local.shape[1:]))
        padded[: len(local)] = local
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel() > 0:
            dist.all_gather(parts, padded, self.group)
        return [part[:count] for part, count in zip(parts, counts)]

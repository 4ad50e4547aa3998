"""Users' ratings of items, generated or read from a file."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from examples.inputs import Archive


class Ratings(NamedTuple):
    users: Tensor  # [N]
    items: Tensor  # [N]
    scores: Tensor  # [N]

    def take(self, index: Tensor) -> "Ratings":
        return Ratings(*(column[index] for column in self))

    def split(self, held_out: str) -> tuple["Ratings", "Ratings"]:
        """Nine tenths for training, and a "random" or the "last" tenth for testing."""
        order = torch.arange(len(self.scores))
        if held_out == "random":  # Sorting first makes the draw the same for any order of the file.
            for column in self:
                order = order[column[order].argsort(stable=True)]
            order = order[torch.randperm(len(order), generator=torch.Generator().manual_seed(0))]
        training, test = order.tensor_split([len(order) * 9 // 10])
        return self.take(training), self.take(test)

    def to(self, device: torch.device) -> "Ratings":
        return Ratings(*(column.to(device) for column in self))

    def checksum(self) -> str:
        return hashlib.sha256(torch.cat([c.view(torch.uint8) for c in self]).numpy()).hexdigest()


def generate_ratings(count: int = 40_000, users: int = 1000, items: int = 500) -> Ratings:
    """Noisy scores from hidden tastes and qualities. A few items take most of the ratings."""
    generator = torch.Generator().manual_seed(0)
    user = torch.randint(users, (count,), generator=generator)
    item = (torch.rand(count, generator=generator) ** 3 * items).long()
    taste = torch.randn(users, 3, generator=generator)[user]
    quality = torch.randn(items, 3, generator=generator)[item]
    liking = (taste[:, 0] + quality[:, 0]) / 2 + (taste[:, 1:] * quality[:, 1:]).sum(1)
    return Ratings(user, item, 6 + liking + torch.randn(count, generator=generator) / 2)


def load_ratings(path: Path) -> Ratings:
    archive = Archive(path)
    users = archive.ids("user", 2**63)
    items, scores = archive.ids("item", 2**63, len(users)), archive.numbers("rating", len(users))
    if len(users) < 2:
        raise ValueError("it has one rating, expected some to train on and some to test")
    # Numbered without gaps, so that a large id costs one row like any other.
    users, items = (ids.unique(return_inverse=True)[1] for ids in (users, items))
    return Ratings(users, items, scores)

"""Click logs for the DLRM example: generated, or made from a file of ratings."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from examples.ratings import Ratings, load_ratings

HEIGHTS = [int(height) for height in np.geomspace(3, 200_000, 26).round()]


class Clicks(NamedTuple):
    ids: Tensor  # [N, features]
    numbers: Tensor  # [N, numeric features]
    labels: Tensor  # [N], 1.0 for a click

    def take(self, index: Tensor, device: torch.device | None = None) -> "Clicks":
        return Clicks(*(column[index].to(device) for column in self))


class Log(NamedTuple):
    training: Clicks
    test: Clicks
    heights: list[int]  # How many ids each feature has.
    checksum: str


def skewed_ids(count: int, heights: list[int], generator: torch.Generator) -> Tensor:
    """`[count, features]` by Zipf's law: id `i` comes up in proportion to about `1 / (i + 1)`."""
    spread = torch.rand(count, len(heights), generator=generator, dtype=torch.float64)
    limits = torch.tensor(heights)
    return ((limits + 1) ** spread).long().clamp(max=limits) - 1


def generate_log(count: int = 50_000) -> Log:
    """Each id has a hidden effect on the odds of a click, and so has each of 13 numbers."""
    generator = torch.Generator().manual_seed(0)
    ids, numbers = (
        skewed_ids(count, HEIGHTS, generator),
        torch.randn(count, 13, generator=generator),
    )
    odds = numbers @ torch.randn(13, generator=generator) / 4 - 1
    for column, height in zip(ids.T, HEIGHTS):
        odds += torch.randn(height, generator=generator)[column] / 2
    clicks = Clicks(ids, numbers, (torch.rand(count, generator=generator) < odds.sigmoid()).float())
    training, test = torch.arange(count).tensor_split([count * 9 // 10])
    return Log(clicks.take(training), clicks.take(test), HEIGHTS, "generated")


def load_log(path: Path) -> Log:
    """A rating above the mean is a click. The numbers say how often the user and the item occur."""
    ratings = load_ratings(path)
    training, test = ratings.split("random")
    heights = [int(ids.max()) + 1 for ids in (ratings.users, ratings.items)]
    popularity = [ids.bincount(minlength=n).log1p() for ids, n in zip(training, heights)]

    def as_clicks(part: Ratings) -> Clicks:
        ids = part.users, part.items
        numbers = torch.stack([of_id[column] for of_id, column in zip(popularity, ids)], 1)
        return Clicks(torch.stack(ids, 1), numbers, (part.scores > training.scores.mean()).float())

    return Log(as_clicks(training), as_clicks(test), heights, ratings.checksum())

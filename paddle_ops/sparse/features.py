"""Lists the bags of several features as rows of the table that joins theirs."""

import json
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from paddle_ops._core.library import entry
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops.segments.layout import Segments

_feature_pattern = entry("feature_pattern")


class FeatureGroup(NamedTuple):
    """The features that read one joined table."""

    name: str  # Of the table's parameter.
    height: int
    numbers: tuple[int, ...]  # Rising, among the `total` features of the input.
    total: int
    layout: str  # As `FeaturePattern` takes it.
    are_apart: bool  # Whether each feature's table comes after that of the one before.


@lru_cache(maxsize=1024)
def _numbers(layout: str) -> list[int]:
    return [number for feature in json.loads(layout) for number in feature]


@operator("feature_pattern", results=3)
class FeaturePattern(Operator):
    """The bags' offsets, sample after sample; their rows; and where each stood in `ids`, if wanted.

    `layout` is a JSON list of `[feature, its table's first row, its table's height]`. The ids of
    the features that it leaves out become slack after the last bag.
    """

    ids: Tensor
    offsets: Tensor | None
    layout: str
    features: int
    height: SymInt
    wants_positions: bool

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        sizes = _numbers(self.layout), self.features, self.height
        return _feature_pattern(self.ids, self.offsets, *sizes, self.wants_positions)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        ids, listed = self.ids, len(_numbers(self.layout)) // 3
        if self.offsets is None:
            bags = entries = ids.shape[0] * listed
        else:
            bags, entries = (self.offsets.shape[0] - 1) // self.features * listed, ids.shape[0]
        return (
            ids.new_empty(bags + 1, dtype=torch.int64),
            ids.new_empty(entries, dtype=torch.int32),
            ids.new_empty(entries if self.wants_positions else 0, dtype=torch.int32),
        )


def list_features(
    ids: Tensor, offsets: Tensor | None, weights: Tensor | None, group: FeatureGroup, height: int
) -> tuple[Segments, Tensor | None]:
    """The group's bags over a joined table of `height` rows, and their weights in that order."""
    is_weighted = weights is not None
    call = FeaturePattern(ids, offsets, group.layout, group.total, height, is_weighted)
    starts, rows, positions = call.apply()
    listed = None if weights is None else weights.index_select(0, positions)
    return Segments(starts, rows, None, height), listed

"""Finds the runs of equal ids in a list."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from paddle_ops._core.checks import check_entry_count
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops._core.torch_private import is_fake

_group_rows = entry("group_rows")


class Groups(NamedTuple):
    """Id `rows[i]` stood at the positions `order[offsets[i]:offsets[i + 1]]`."""

    rows: Tensor
    offsets: Tensor
    order: Tensor | None


def find_groups(rows: Tensor, height: int) -> Groups:
    """So as not to wait for their number, CUDA pads the groups with empty ones, one for each id."""
    return Groups(*_group_rows(rows, height, False, None))


@operator("group_rows", results=3, is_graph_safe=False)
class GroupRows(Operator):
    """The fields of `Groups`. Their size depends on the data, so CUDA waits.

    With int32 `labels`, the order holds each id's label in place of its position.
    """

    rows: Tensor
    height: SymInt
    labels: Tensor | None = None

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        return _group_rows(self.rows, self.height, True, self.labels)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        if not is_fake(self.rows):
            raise NotImplementedError(
                "the number of distinct rows depends on the data, which meta tensors do not have"
            )
        check_entry_count("rows", self.rows)
        distinct: Any = torch.library.get_ctx().new_dynamic_size()
        return (
            self.rows.new_empty(distinct, dtype=torch.int64),
            self.rows.new_empty(distinct + 1, dtype=torch.int64),
            self.rows.new_empty(self.rows.shape, dtype=torch.int32),
        )

"""Finds the runs of equal ids in a list."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from paddle_ops._core.checks import check_entry_count
from paddle_ops._core.function import Function
from paddle_ops._core.library import declare_kernel
from paddle_ops._core.operator import Operator
from paddle_ops._core.strides import optional_array

_group_out = declare_kernel(
    "group_rows_out",
    "Tensor(a!) distinct, Tensor(b!) offsets, Tensor(c!) order, Tensor(d!) count, Tensor rows, "
    "int height, bool waits, Tensor? labels",
)


class Groups(NamedTuple):
    """Id `rows[i]` stood at the positions `order[offsets[i]:offsets[i + 1]]`."""

    rows: Tensor
    offsets: Tensor
    order: Tensor | None


def _allocate(rows: Tensor, distinct: int) -> tuple[Tensor, Tensor, Tensor]:
    check_entry_count("rows", rows)
    return (
        rows.new_empty(distinct, dtype=torch.int64),
        rows.new_empty(distinct + 1, dtype=torch.int64),
        rows.new_empty(*rows.shape, dtype=torch.int32),
    )


def find_groups(
    rows: Tensor, height: int, waits: bool = False, labels: Tensor | None = None
) -> Groups:
    """Unless it `waits` for their number, CUDA pads the groups with empty ones, one for each id.

    With int32 `labels`, the order holds each id's label in place of its position.
    """
    distinct, offsets, order = _allocate(rows, rows.shape[0])
    count = offsets.new_empty(1)
    _group_out(
        distinct, offsets, order, count, rows.contiguous(), height, waits, optional_array(labels)
    )
    if waits or rows.is_cpu:
        found = int(count)
        return Groups(distinct.resize_(found), offsets.resize_(found + 1), order)
    return Groups(distinct, offsets, order)


class GroupRows(Function):
    """The fields of `Groups`. Their size depends on the data, so CUDA waits."""

    schema = "group_rows(Tensor rows, SymInt height, Tensor? labels) -> (Tensor, Tensor, Tensor)"

    @classmethod
    def run(cls, *args: Any) -> tuple[Tensor | None, ...]:
        rows, height, labels = args
        return tuple(find_groups(rows, height, True, labels))

    @classmethod
    def fake(cls, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        if not is_fake(args[0]):
            raise NotImplementedError(
                "the number of distinct rows depends on the data, which meta tensors do not have"
            )
        distinct: Any = torch.library.get_ctx().new_dynamic_size()
        return _allocate(args[0], distinct)


group_rows = Operator(GroupRows)

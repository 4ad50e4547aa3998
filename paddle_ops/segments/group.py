"""Finds the runs of equal ids in a list."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from paddle_ops._checks import check_entry_count
from paddle_ops._extension import declare_kernel
from paddle_ops._function import Function
from paddle_ops._operator import Operator

_group_out = declare_kernel(
    "group_rows_out",
    "Tensor(a!) distinct, Tensor(b!) offsets, Tensor(c!) order, Tensor(d!) count, Tensor rows, "
    "int height, bool waits",
)


class Groups(NamedTuple):
    """Id `rows[i]` stood at the positions `order[offsets[i]:offsets[i + 1]]`."""

    rows: Tensor
    offsets: Tensor
    order: Tensor | None


def _allocate(rows: Tensor, distinct: int) -> tuple[Tensor, Tensor, Tensor]:
    check_entry_count("rows", rows)
    order = rows.new_empty(rows.shape, dtype=torch.int32)
    return rows.new_empty((distinct,)), rows.new_empty((distinct + 1,)), order


def group_padded(rows: Tensor, height: int, waits: bool = False) -> tuple[Groups, Tensor]:
    """Groups padded with empty ones to the number of ids, and their count, left on the device."""
    out, count = _allocate(rows, rows.shape[0]), rows.new_empty((1,))
    _group_out(*out, count, rows.contiguous(), height, waits)
    return Groups(*out), count


class GroupRows(Function):
    """The fields of `Groups` for int64 ids. Their size depends on the data, so CUDA waits."""

    schema = "group_rows(Tensor rows, SymInt height) -> (Tensor, Tensor, Tensor)"

    @classmethod
    def run(cls, *args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        rows, height = args
        groups, count = group_padded(rows, height, waits=True)
        distinct = int(count)
        return groups.rows.resize_(distinct), groups.offsets.resize_(distinct + 1), groups.order

    @classmethod
    def fake(cls, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        if not is_fake(args[0]):
            raise NotImplementedError(
                "the number of distinct rows depends on the data, which meta tensors do not have"
            )
        distinct: Any = torch.library.get_ctx().new_dynamic_size()
        return _allocate(args[0], distinct)


group_rows = Operator(GroupRows)

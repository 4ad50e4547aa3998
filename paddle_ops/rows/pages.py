"""Puts tables on huge pages where it can: they spare scattered rows most of their TLB misses."""

import torch
from torch import Tensor

from paddle_ops._core.checks import FLOATS
from paddle_ops._core.library import entry
from paddle_ops._core.modes import (
    is_plain,
)

_prefer_huge_pages = entry("prefer_huge_pages")


def prefer_huge_pages(table: Tensor) -> None:
    """Changes no value. It takes effect on the memory that has not been written yet."""
    if table.is_cpu and table.dtype in FLOATS and is_plain(table) and table.is_contiguous():
        _prefer_huge_pages(table.detach().view(-1))


def new_state(table: Tensor, value: complex, dtype: torch.dtype) -> Tensor:
    """`full_like`, on huge pages."""
    state = torch.empty_like(table, dtype=dtype)
    prefer_huge_pages(state)
    return state.fill_(value)

"""Random starting values for a table, of which a rank can draw its own rows alone."""

from collections.abc import Iterable

import torch
from torch import Tensor

_PAGE_ELEMENTS = 2**18


def new_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


@torch.no_grad()
def fill_normal_(
    part: Tensor, runs: Iterable[range] | None = None, seed: int | None = None
) -> None:
    """Fills `part [rows, D]` from N(0, 1), as if it were these `runs` of a taller table's rows.

    Each page of rows has a seed of its own, so a row's values do not depend on who draws it.
    """
    if part.is_meta or part.numel() == 0:
        return
    seed = new_seed() if seed is None else seed
    generator = torch.Generator(part.device)
    page_rows = max(_PAGE_ELEMENTS // part.shape[1], 1)
    page, drawn, filled = part.new_empty(page_rows, part.shape[1]), None, 0
    for run in [range(len(part))] if runs is None else runs:
        for number in range(run.start // page_rows, (run.stop - 1) // page_rows + 1):
            if number != drawn:
                page.normal_(generator=generator.manual_seed(seed + number))
                drawn = number
            first = number * page_rows
            rows = page[max(run.start - first, 0) : run.stop - first]
            part[filled : filled + len(rows)] = rows
            filled += len(rows)

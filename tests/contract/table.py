"""Every public operator and layer. A row added in `rows/` gets every check in this folder."""

import pytest

from tests.contract.rows import attention, layers, matrices, sequences, tables

FAMILIES = {
    family.__name__.rpartition(".")[2]: family.ROWS
    for family in (sequences, matrices, attention, tables, layers)
}
ROWS = [row for rows in FAMILIES.values() for row in rows]
BY_NAME = {row.name: row for row in ROWS}


def each_row(where=lambda row: True):
    return pytest.mark.parametrize("row", list(filter(where, ROWS)), ids=lambda row: row.name)

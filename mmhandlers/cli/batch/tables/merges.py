"""A cell that is merged over several rows shows for them all, but is stored only in the first."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from openpyxl.utils import column_index_from_string

from mmhandlers.cli.batch.tables.grid import Line

MERGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")
BLOCK_BYTES, OVERLAP_BYTES = 1 << 20, 100


def merged_down(sheet: Any) -> dict[int, dict[int, int]]:
    """Give the last row of each such cell, by its first row and its column from 0."""
    found: dict[int, dict[int, int]] = defaultdict(dict)
    # They are listed after the rows, and openpyxl gives them only if it holds the whole sheet in memory.
    with sheet._get_source() as source:
        block = b""
        while more := source.read(BLOCK_BYTES):
            block = block[-OVERLAP_BYTES:] + more
            for column, first, last in MERGE.findall(block):
                if int(last) > int(first):
                    found[int(first)][column_index_from_string(column.decode()) - 1] = int(last)
    return found


def filled(lines: Iterable[Line], merges: Mapping[int, Mapping[int, int]]) -> Iterator[Line]:
    carried: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
    for number, cells in lines:
        carried = {column: each for column, each in carried.items() if each[0] >= number}
        row = [*cells, *[""] * (max(carried, default=-1) + 1 - len(cells))]
        for column, (_, text) in carried.items():
            row[column] = text
        starting = merges.get(number, {}).items()
        carried |= {column: (last, row[column]) for column, last in starting if column < len(row)}
        yield number, row

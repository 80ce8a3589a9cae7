"""What tables of rows and columns share: finding the header, and making records under it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mmhandlers.cli.batch.columns import CONTENT_FIELDS, Columns, field_name
from mmhandlers.errors import InputError, json_fault

Records = Iterator[tuple[str, dict[str, Any]]]  # a place such as "line 2", and the filled cells there
Line = tuple[int, Sequence[Any]]  # a number, and its cells

JSON_CELLS = ("messages", "documents", "sentences", "parameters")
HEADER_ROWS = 30  # the header is among so many of the first rows that are not empty
SHOWN_NAMES = 20


@dataclass
class Header:
    headings: dict[str, str] = field(default_factory=dict)  # by field name, as the table writes them
    notes: set[str] = field(default_factory=set)  # on how the table was read


class Uncalculated(str):
    """A formula that was saved without its value."""


class Faulty(str):
    """A spreadsheet's error, such as #N/A, in place of a value."""


def first_rows(lines: Iterable[Line]) -> list[Line]:
    return list(islice((line for line in lines if any(cell.strip() for cell in line[1])), HEADER_ROWS))


def find_header(rows: Sequence[Line], columns: Columns) -> Line | None:
    """Find the first row that names the columns, unless it looks like data under some other header."""
    widest = 0
    for index, (number, cells) in enumerate(rows):
        names = _names_in(cells)
        if columns.is_header(names) and not (
            columns.named and _is_outgrown(cells, rows[index + 1 :], columns)
        ):
            is_under_a_title = widest < len(names) or (index, widest) == (1, 1)
            if is_under_a_title or number > rows[index - 1][0] + 1 or sum(map(columns.reads, names)) > 1:
                return number, cells
        widest = max(widest, len(names))
    return None


def _names_in(cells: Sequence[str]) -> set[str]:
    return {field_name(cell[:200]) for cell in cells} - {""}


def _is_outgrown(cells: Sequence[str], below: Sequence[Line], columns: Columns) -> bool:
    """Tell a label such as "Title: Spring" by a later row that names the columns too, and is wider."""
    width = max(index for index, cell in enumerate(cells, start=1) if cell.strip())
    later = (_names_in(line[1]) for line in below)
    return any(len(names) > width and columns.is_header(names) for names in later)


def no_header(rows: Sequence[Line], columns: Columns, unit: str) -> InputError:
    """Say what is missing from the row that is most like a header."""

    def likeness(line: Line) -> tuple[int, int]:
        names = _names_in(line[1])
        return len(names & columns.named.keys()), len(names)

    number, cells = max(rows, key=likeness, default=(1, []))
    return InputError(f"{unit} {number}: {missing_columns([cell.strip() for cell in cells], columns)}")


def missing_columns(headings: Sequence[str], columns: Columns) -> str:
    found = ", ".join(repr(each[:40]) for each in islice(filter(None, headings), SHOWN_NAMES)) or "nothing"
    names = {field_name(each[:200]) for each in headings}
    if missing := [typed for name, typed in columns.named.items() if name not in names]:
        return f"no column is called {missing[0]!r}. The header seems to hold {found}. Name one of those."
    return (
        f"the first row must be a header, or a title above one, and it seems to hold {found}. No column is "
        'called text, image, audio, video or messages, so say which to send, with --text "{COLUMN}" and '
        "--image COLUMN."
    )


def column_names(cells: Sequence[str], place: str, columns: Columns, header: Header) -> list[str]:
    names = [field_name(cell) for cell in cells]
    if "inputs" in names and not columns.named:
        raise InputError(
            f"{place}: a request keeps the name 'inputs' for itself. Rename that column, or map it with "
            "--text or --image."
        )
    refuse_repeats([name for name in names if not columns.named or columns.reads(name)], place)
    header.headings |= {name: " ".join(cell.split()) for name, cell in zip(names, cells, strict=True) if name}
    return names


def refuse_repeats(names: list[str], place: str) -> None:
    if len(set(names)) < len(names) and (
        repeated := [name for name, count in Counter(names).items() if name and count > 1]
    ):
        raise InputError(f"{place}: {repeated[0][:40]!r} is named twice. Rename or remove one.")


def record_of(names: list[str], cells: Sequence[Any], place: str, columns: Columns) -> dict[str, Any]:
    record = {}
    for name, cell in zip(names, cells, strict=False):
        if type(cell) is str:
            cell = cell.strip().replace("\r\n", "\n")
        elif isinstance(cell, Uncalculated) and not columns.reads(name):
            continue
        if name and cell:
            record[name] = cell
    for name in () if columns.maps_content else record.keys() & JSON_CELLS:
        if type(record[name]) is str and (not columns.named or name in CONTENT_FIELDS):
            record[name] = parse_json(record[name], f"{place}: the cell under '{name}'")
    return record


def refuse_valueless(record: dict[str, Any], where: str, columns: Columns) -> None:
    for name, cell in record.items():
        if type(cell) is Faulty and (columns.sends(name) or name == columns.id):
            raise InputError(f"{where}: the cell under '{name}' holds the error {cell}. Correct or empty it.")
        if type(cell) is Uncalculated:
            raise InputError(
                f"{where}: the formula under '{name}' was saved without its value, and is never evaluated "
                "here. Open the file in a spreadsheet program, and save it again."
            )


def refuse_second_header(names: list[str], cells: Sequence[str], place: str) -> None:
    if names[0][:1] != cells[0].lstrip("\ufeff ")[:1].lower():  # as in nearly every row
        return
    pairs = zip(names, cells, strict=False)
    if len(cells) >= len(names) > 1 and all(
        len(cell) < 200 and field_name(cell.lstrip("\ufeff")) == name for name, cell in pairs
    ):
        raise InputError(f"{place}: the header is repeated. Remove it.")


def number_text(number: float) -> str:
    """Write a number as a spreadsheet shows it: 7.0 is 7, and 0.1 + 0.2 is 0.3."""
    return str(int(number)) if abs(number) < 1e21 and number == int(number) else f"{number:.15g}"


def parse_json(text: str, where: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        cause = json_fault(error) if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{where} is not one valid JSON value ({cause}). Correct it.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return value


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=lambda _: None)

"""Read CSV and JSON Lines."""

import codecs
import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO, TextIO

from mmhandlers.cli.batch.columns import Columns, field_name
from mmhandlers.cli.batch.tables import grid
from mmhandlers.cli.batch.tables.grid import Header, Line, Records
from mmhandlers.errors import InputError

SEPARATORS = ",;\t|"
NAMED_SEPARATOR = re.compile(r'"?sep=([^\r\n])"?[\s,;]*', re.IGNORECASE)  # Excel reads this above the header
LONGEST_CELL = 2**31 - 1  # a cell may hold a file, in base64
BLOCK_BYTES = 1 << 20
HEADER_CHARACTERS = 1_000_000  # of the file's start, in which the header is looked for


def encoding_of(file: BinaryIO, named: str | None) -> str:
    """Go by the byte-order mark. Without one, the encoding that was named is for text that is not UTF-8."""
    marked = json.detect_encoding(file.read(4))
    return named if named and marked == "utf-8" and not _is_utf8(file) else marked


def _is_utf8(file: BinaryIO) -> bool:
    """ASCII alone proves nothing: ISO-2022-JP is written in it."""
    file.seek(0)
    try:
        pieces = codecs.iterdecode(iter(partial(file.read, BLOCK_BYTES), b""), "utf-8")
        return False in {piece.isascii() for piece in pieces}
    except UnicodeError:
        return False


def wrong_encoding(subject: str, named: str | None, other_way: str = "") -> str:
    return (
        f"{subject} is not {named or 'Unicode'} text. Save it as UTF-8{other_way}, or name its encoding: "
        "Excel on Western Windows writes --encoding cp1252."
    )


def read_csv(file: TextIO, columns: Columns, header: Header) -> Records:
    csv.field_size_limit(LONGEST_CELL)
    start = file.readlines(HEADER_CHARACTERS)
    separator, first = _locate_header(start, columns, is_tabbed=not file.name.lower().endswith(".csv"))
    if any(
        line.strip(f'{SEPARATORS}" \r\n') and not NAMED_SEPARATOR.fullmatch(line)
        for line in start[: first - 1]
    ):
        header.notes.add(f"The header is on line {first}; what stands above it is not read.")
    reader = csv.reader(
        chain(islice(start, first - 1, None), file),
        delimiter=separator,
        skipinitialspace=f"{separator} " in start[first - 1],
        strict=True,
    )
    place = f"line {first}"
    try:
        names = grid.column_names(next(reader), place, columns, header)
        width = max(index for index, name in enumerate(names, start=1) if name)
        place = f"line {first + reader.line_num}"
        for cells in reader:
            if any(map(str.strip, cells)):
                _check_width(cells, width, len(names) if columns.named else width, place)
                grid.refuse_second_header(names, cells, place)
                yield place, grid.record_of(names, cells, place, columns)
            place = f"line {first + reader.line_num}"
    except csv.Error:
        raise InputError(
            f'{place}: a quote is not closed, or text follows it. Inside a quoted cell, write " as "".'
        ) from None


def _locate_header(start: list[str], columns: Columns, is_tabbed: bool) -> tuple[str, int]:
    """Give the separator and the header's line: the earliest header, and then the one with most columns."""
    named = NAMED_SEPARATOR.fullmatch(next(filter(str.strip, start), ""))
    lines = [
        "\n" if index < 5 and NAMED_SEPARATOR.fullmatch(each) else each for index, each in enumerate(start)
    ]
    likeliest = named[1] if named else "\t" * is_tabbed  # it decides for a table of one column
    readings = {each: grid.first_rows(_split(lines, each)) for each in likeliest + SEPARATORS}
    found = {each: line for each, rows in readings.items() if (line := grid.find_header(rows, columns))}
    if not found:
        rows = max(readings.values(), key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
        raise grid.no_header(rows, columns, "line")
    separator = min(found, key=lambda each: (found[each][0], -len(found[each][1])))
    return separator, found[separator][0]


def _split(lines: list[str], separator: str) -> Iterator[Line]:
    number = 1
    with suppress(csv.Error, ValueError):  # this separator is not the one
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1


def _check_width(cells: Sequence[str], width: int, most: int, place: str) -> None:
    """Refuse a row whose cells may have shifted. Up to `most`, a column needs no heading."""
    if len(cells) < width or (len(cells) != most and any(map(str.strip, cells[width:]))):
        raise InputError(
            f"{place}: the row has {len(cells)} cells, and the header names {width}. Give every row all "
            "its cells, and put quotes around one that holds a separator or a line break."
        )


def read_json_lines(file: TextIO, columns: Columns, header: Header) -> Records:
    for line, text in enumerate(file, start=1):
        if not text.strip():
            continue
        place = f"line {line}"
        record = grid.parse_json(text, place)
        if not isinstance(record, dict):
            raise InputError(f'{place} should be one object, such as {{"id": 1, "text": "red shoes"}}.')
        record = _named(record, place, columns, header)
        if "inputs" not in columns.named:
            inputs = record.pop("inputs", {})  # the line may be a whole request body
            if not isinstance(inputs, dict):
                raise InputError(f"{place}: 'inputs' should be one object of fields, such as 'text'.")
            record |= _named(inputs, place, columns, header)
            header.headings.pop("inputs", None)
        yield place, record
    if columns.named and not columns.is_header(header.headings):
        raise InputError(f"in every line: {grid.missing_columns([*header.headings.values()], columns)}")


def _named(record: dict[str, Any], place: str, columns: Columns, header: Header) -> dict[str, Any]:
    names = [field_name(key) for key in record]
    grid.refuse_repeats(names, place)
    for name, key in zip(names, record, strict=True):
        if name not in header.headings and (len(header.headings) < grid.SHOWN_NAMES or columns.reads(name)):
            header.headings[name] = key
    return {name: value for name, value in zip(names, record.values(), strict=True) if value is not None}

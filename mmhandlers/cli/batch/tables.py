"""Read CSV and JSON Lines files as records, one at a time. What is ambiguous is an error, with its line."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from mmhandlers.errors import InputError, json_fault
from mmhandlers.payload.content import CONTENT_KEYS

Records = Iterator[tuple[int, dict[str, Any]]]  # a line's number, and its fields

CONTENT_FIELDS = {*CONTENT_KEYS, "messages", "query", "documents", "source_sentence", "sentences"}
JSON_CELLS = ("messages", "documents", "sentences", "parameters")
SEPARATORS = ",;\t"
LONGEST_CELL = 2**31 - 1  # a cell may hold a file, in base64


def read_table(path: Path) -> Records:
    readers: dict[str, Callable[[TextIO], Records]] = {
        **dict.fromkeys((".csv", ".tsv"), _read_csv),
        **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
    }
    if path.suffix.lower() not in readers:
        raise InputError(f"{path} is not a folder, nor named .csv, .tsv or .jsonl. Save it as one of those.")
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))  # by the byte-order mark; UTF-8 without one
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield from readers[path.suffix.lower()](file)
    except UnicodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8 ('CSV UTF-8' in Excel).") from None
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def field_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _read_csv(file: TextIO) -> Records:
    csv.field_size_limit(LONGEST_CELL)
    # Excel may write the line "sep=;" above the header.
    lines = ((number, line) for number, line in enumerate(file) if line.strip(f'{SEPARATORS}" \r\n'))
    above, heading = next((each for each in lines if not re.fullmatch(r"sep=.\s*", each[1])), (0, ""))
    separator = max(SEPARATORS, key=lambda each: _fitness(heading, each))
    reader = csv.reader(
        chain([heading], file), delimiter=separator, skipinitialspace=f"{separator} " in heading, strict=True
    )
    line = above + 1
    try:
        names = _column_names(next(reader, []), line)
        line = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, _record(names, cells, line)
            line = above + reader.line_num + 1
    except csv.Error:
        raise InputError(
            f'line {line}: a quote is not closed, or text follows it. Inside a quoted cell, write " as "".'
        ) from None


def _fitness(heading: str, separator: str) -> tuple[bool, int]:
    names = [field_name(cell.strip().strip('"')) for cell in heading.split(separator)]
    return not CONTENT_FIELDS.isdisjoint(names), len(names)


def _column_names(cells: list[str], line: int) -> list[str]:
    names = [field_name(cell) for cell in cells]
    if CONTENT_FIELDS.isdisjoint(names):
        raise InputError(
            f"line {line}: the first row must be a header with a column called text, image, audio, video or "
            "messages, between commas, semicolons or tabs. Rename the column, or remove what is above the "
            "header."
        )
    if "inputs" in names:
        raise InputError(f"line {line}: a request keeps the name 'inputs' for itself. Rename that column.")
    _refuse_repeats(names, line)
    return names


def _refuse_repeats(names: list[str], line: int) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"line {line}: {repeated[0][:40]!r} is named twice. Rename or remove one.")


def _record(names: list[str], cells: list[str], line: int) -> dict[str, Any]:
    width = max(index for index, name in enumerate(names, start=1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"line {line}: the row has {len(cells)} cells, and the header names {width}. Give every row all "
            "its cells, and put quotes around one that holds a separator or a line break."
        )
    if len(names) > 1 and [field_name(cell.lstrip("\ufeff")) for cell in cells] == names:
        raise InputError(f"line {line}: the header is repeated. Remove it.")
    record: dict[str, Any] = {
        name: cell.strip().replace("\r\n", "\n")
        for name, cell in zip(names, cells, strict=False)
        if name and cell.strip()
    }
    for name in record.keys() & JSON_CELLS:
        record[name] = _parse(record[name], f"line {line}: the cell under '{name}'")
    return record | ({"id": record.get("id")} if "id" in names else {})


def _read_json_lines(file: TextIO) -> Records:
    for line, text in enumerate(file, start=1):
        if not text.strip():
            continue
        record = _parse(text, f"line {line}")
        if not isinstance(record, dict):
            raise InputError(f'line {line} should be one object, such as {{"id": 1, "text": "red shoes"}}.')
        record = _named(record, line)
        inputs = record.pop("inputs", {})  # the line may be a whole request body
        if not isinstance(inputs, dict):
            raise InputError(f"line {line}: 'inputs' should be one object of fields, such as 'text'.")
        yield line, record | _named(inputs, line)


def _named(record: dict[str, Any], line: int) -> dict[str, Any]:
    _refuse_repeats([field_name(key) for key in record], line)
    return {field_name(key): value for key, value in record.items() if value is not None}


def _parse(text: str, where: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice")
        return dict(pairs)

    try:
        # pandas writes NaN for an empty cell.
        return json.loads(text, object_pairs_hook=unique, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        cause = json_fault(error) if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{where} is not one valid JSON value ({cause}). Correct it.") from None

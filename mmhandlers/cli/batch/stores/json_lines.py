"""Results as JSON Lines. Lines are appended, so a kill can spoil only the last."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic_core import from_json

from mmhandlers.cli.batch.records import PAGES, Record, json_bytes
from mmhandlers.cli.writing import naming_file, replacing
from mmhandlers.errors import InputError

Entry = Record | bytes  # a line that is only copied need not be parsed
Fetch = Callable[[int, int], list[Entry]]

OPENING = b'{"id": '
VECTOR = re.compile(rb'"embedding": (\[\[?)-?\d')
BUFFER_BYTES = 1 << 20


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path

    def heads(self) -> Iterator[tuple[int, Record]]:
        """Yield offsets and records less their vectors. What a kill left unfinished is cut from the file."""
        if not self.path.exists():
            return
        offset = whole = 0
        line = b"\n"
        row: list[tuple[int, Record]] = []  # the records of one row, while some are still to come
        with naming_file(self.path), self.path.open("r+b", BUFFER_BYTES) as file:
            for number, line in enumerate(file, start=1):
                if (head := self._checked(_parse(_less_vector(line)) or _parse(line), line, number)) is None:
                    break
                if row and row[0][1]["id"] != head["id"]:  # someone has deleted one of its pages
                    yield from row
                    whole, row = offset, []
                row.append((offset, head))
                offset += len(line)
                if len(row) >= head.get(PAGES, 1):
                    yield from row
                    whole, row = offset, []
            if whole < file.seek(0, os.SEEK_END):
                file.truncate(whole)
            elif not line.endswith(b"\n"):
                file.write(b"\n")

    def records(self) -> Iterator[Record]:
        if self.path.exists():
            with self.path.open("rb", BUFFER_BYTES) as file:
                lines = enumerate(file, start=1)
                yield from filter(None, (self._checked(_parse(line), line, number) for number, line in lines))

    def _checked(self, record: Record | None, line: bytes, number: int) -> Record | None:
        """Give None for a half-written last line, and refuse any other that is no result."""
        if record is None and not line.endswith(b"\n") and line[: len(OPENING)] == OPENING[: len(line)]:
            return None
        if record is None or "id" not in record or "digest" not in record:
            raise InputError(f"{self.path}, line {number} is not a result of batch. Name another file.")
        return record

    @contextmanager
    def fetching(self) -> Iterator[Fetch]:
        def fetch(offset: int, count: int) -> list[Entry]:
            file.seek(offset)
            return [file.readline() for _ in range(count)]

        with self.path.open("rb") as file:
            yield fetch

    def append(self, records: Iterable[Record]) -> int:
        """Add one row's records, and give the offset of the first."""
        with naming_file(self.path), self.path.open("ab") as file:
            offset = file.tell()
            file.write(b"".join(map(_line, records)))
        return offset

    def replace(self, entries: Callable[[], Iterable[Entry]]) -> None:
        with replacing(self.path) as file:
            file.writelines(map(_line, entries()))


def record_in(entry: Entry) -> Record:
    return (_parse(entry) or {}) if isinstance(entry, bytes) else entry


def _line(entry: Entry) -> bytes:
    return entry if isinstance(entry, bytes) else json_bytes(entry) + b"\n"


def _less_vector(line: bytes) -> bytes:
    """Cut the digits out, which would take nearly all the time of parsing."""
    if (found := VECTOR.search(line)) and (end := line.find(b"]" * len(found[1]), found.end())) > 0:
        return line[: found.end(1)] + line[end:]
    return line


def _parse(line: bytes) -> Record | None:
    # The first is several times faster, but refuses half a surrogate pair.
    for parse in (from_json, json.loads):
        with suppress(ValueError):
            value = parse(line)
            return value if isinstance(value, dict) else None
    return None

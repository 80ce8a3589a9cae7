"""Read a table as records, one at a time. What is ambiguous is an error, with its place."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmhandlers.cli.batch.columns import Columns
from mmhandlers.cli.batch.tables import text
from mmhandlers.cli.batch.tables.grid import Header, Records
from mmhandlers.cli.extras import require_tables
from mmhandlers.errors import InputError

CSV, JSON_LINES, WORKBOOKS, PARQUET = (
    (".csv", ".tsv"),
    (".jsonl", ".ndjson"),
    (".xlsx", ".xlsm"),
    (".parquet",),
)
SUFFIXES = (*CSV, *JSON_LINES, *WORKBOOKS, *PARQUET)


@dataclass(frozen=True)
class Table:
    path: Path
    columns: Columns
    sheet: str | None = None
    encoding: str | None = None
    header: Header = field(default_factory=Header)  # filled as the table is read

    @property
    def is_json(self) -> bool:
        return self.path.suffix.lower() in JSON_LINES

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each row's place, and its filled cells by their columns' field names."""
        name = str(self.path)
        try:
            for place, record in self._read():
                yield f"{name}, {place}", record
        except InputError as error:
            raise InputError(f"{name}, {error}") from None
        except UnicodeError:
            raise InputError(
                text.wrong_encoding(name, self.encoding, " ('CSV UTF-8' in Excel) or as .xlsx")
            ) from None

    def _read(self) -> Records:
        suffix = self.path.suffix.lower()
        if suffix in WORKBOOKS:
            require_tables(self.path, ".csv")
            from mmhandlers.cli.batch.tables.workbook import read_workbook

            yield from read_workbook(self.path, self.sheet, self.columns, self.header)
        elif suffix in PARQUET:
            require_tables(self.path, ".csv")
            from mmhandlers.cli.batch.tables.parquet import read_parquet

            yield from read_parquet(self.path, self.columns, self.header)
        else:
            with self.path.open("rb") as start:
                encoding = text.encoding_of(start, self.encoding)
            with self.path.open(encoding=encoding, newline="") as file:
                read = text.read_json_lines if self.is_json else text.read_csv
                yield from read(file, self.columns, self.header)

"""The two formats of --out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from mmhandlers.cli.batch.records import Record
from mmhandlers.cli.batch.stores.json_lines import Entry, Fetch, JsonLines
from mmhandlers.cli.extras import require_tables
from mmhandlers.errors import InputError

PARQUET_MARK, PARQUET_SUFFIXES = b"PAR1", (".parquet", ".pq")
OTHER_FORMATS = {
    *("csv", "tsv", "xlsx", "xlsm", "xls", "ods", "json", "xml", "yaml", "yml", "html", "md", "pdf", "docx"),
    *("npy", "npz", "arrow", "feather", "orc", "avro", "h5", "hdf5", "pkl", "pickle", "pt", "safetensors"),
    *("db", "sqlite", "sqlite3", "duckdb", "lance", "faiss", "gz", "bz2", "xz", "zst", "zip", "tar"),
}


class Store(Protocol):
    path: Path

    def heads(self) -> Iterator[tuple[int, Record]]:
        """Yield each record's position, with the keys that say which row it answers, and how."""

    def records(self) -> Iterator[Record]: ...

    def fetching(self) -> AbstractContextManager[Fetch]:
        """Give a function from a position and a count to the entries there."""

    def replace(self, entries: Callable[[], Iterable[Entry]]) -> None:
        """Write the file anew. It takes the old one's place once it is whole."""


def open_store(path: Path) -> Store:
    """Tell an existing file's format by its content, since JSON Lines was once written under any name."""
    start = b""
    if path.exists():
        with path.open("rb") as file:
            start = file.read(len(PARQUET_MARK))
    elif path.suffix.lower()[1:] in OTHER_FORMATS:
        others = {".npy": " --npy adds a matrix.", ".md": " --markdown adds the texts."}
        raise InputError(
            f"Invalid --out: batch does not write {path.suffix} files. Name it {path.stem}.jsonl for JSON "
            f"Lines, or {path.stem}.parquet.{others.get(path.suffix.lower(), '')}"
        )
    if start == PARQUET_MARK or (not start and path.suffix.lower() in PARQUET_SUFFIXES):
        require_tables(path, ".jsonl")
        from mmhandlers.cli.batch.stores.parquet import Parquet

        return Parquet(path)
    return JsonLines(path)


def journal_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.journal")

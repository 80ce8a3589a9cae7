"""The results file: the only record of progress. Lines are appended, so a kill can spoil only the last."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmhandlers.cli.batch.source import Row
from mmhandlers.cli.writing import naming_file, replacing
from mmhandlers.errors import InferenceError, InputError

OPENING = b'{"id": '
# Each, with what must stay the same. Older results and endpoints lack the second.
FINGERPRINTS = {
    "fingerprint": "model, settings and options",
    "processor_fingerprint": "tokenizer, template and processor files",
}


@contextmanager
def open_results(path: Path, retry_failed: bool) -> Iterator["Results"]:
    path = path.resolve()
    try:
        # An unnamed database is a temporary file, so memory does not grow with the number of ids.
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0), closing(sqlite3.connect("")) as index:
            yield Results(path, index, retry_failed)
    except Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it, or name another --out.") from None
    except sqlite3.OperationalError as error:
        raise InferenceError(
            f"The temporary index of {path} could not be written: {error}. Free some space in /var/tmp, "
            "or name another folder in TMPDIR."
        ) from None


class Results:
    def __init__(self, path: Path, index: sqlite3.Connection, retry_failed: bool) -> None:
        self.path = path
        self.index = index
        self.count = self.failed = 0
        self.first_failure = ""
        self.fingerprints: dict[str, str] = {}
        index.execute("CREATE TABLE done (id TEXT PRIMARY KEY, digest TEXT)")
        index.execute("CREATE TABLE asked (id TEXT PRIMARY KEY)")
        if path.exists():
            self._load(retry_failed)
            if retry_failed:
                self._drop_failed()

    def _load(self, skip_failed: bool) -> None:
        whole, line = 0, b"\n"
        with naming_file(self.path), self.path.open("r+b") as file:
            for number, line in enumerate(file, start=1):
                result = _parse(line)
                if (
                    result is None
                    and not line.endswith(b"\n")
                    and line[: len(OPENING)] == OPENING[: len(line)]
                ):
                    file.truncate(whole)
                    return
                if result is None or not {"id", "digest"} <= result.keys():
                    raise InputError(
                        f"{self.path}, line {number} is not a result of batch. Name another --out."
                    )
                whole += len(line)
                if not (skip_failed and "error" in result):
                    self._count(result)
                    digest = None if "error" in result else result["digest"]
                    self.index.execute(
                        "INSERT OR REPLACE INTO done VALUES (?, ?)", (_key(result["id"]), digest)
                    )
            if not line.endswith(b"\n"):
                file.write(b"\n")

    def _drop_failed(self) -> None:
        with replacing(self.path) as new, self.path.open("rb") as old:
            new.writelines(line for line in old if "error" not in json.loads(line))

    def _count(self, result: dict[str, Any]) -> None:
        for key, covered in FINGERPRINTS.items():
            if (found := result.get(key)) and found != self.fingerprints.setdefault(key, found):
                raise InputError(
                    f"The vector of row {result['id']!r} has the {key} {found}, and those in {self.path} "
                    f"have {self.fingerprints[key]}, so they cannot be compared. Use the same {covered}, or "
                    "name another --out."
                )
        self.count += 1
        if "error" in result:
            self.failed += 1
            self.first_failure = self.first_failure or f"row {result['id']!r}: {result['error']}"

    def compare(self, rows: Iterable[Row]) -> tuple[int, int]:
        """How many rows there are, and how many of them have no result yet."""
        total = left = 0
        for row in rows:
            if not self.index.execute("INSERT OR IGNORE INTO asked VALUES (?)", (_key(row.id),)).rowcount:
                raise InputError(f"{row.where}: the id {row.id!r} is used twice. Give each row its own.")
            stored = self._stored(row)
            if stored and stored[0] not in (None, row.digest):
                raise InputError(
                    f"{row.where}: the row or the options have changed since {self.path} got a result for "
                    f"the id {row.id!r}. Name another --out, or delete that result's line."
                )
            total, left = total + 1, left + (stored is None)
        return total, left

    def holds(self, row: Row) -> bool:
        return self._stored(row) is not None

    def _stored(self, row: Row) -> tuple[str | None] | None:
        return self.index.execute("SELECT digest FROM done WHERE id = ?", (_key(row.id),)).fetchone()

    def append(self, answered: Iterable[tuple[Row, dict[str, Any]]]) -> None:
        with naming_file(self.path), self.path.open("ab") as file:
            for row, reply in answered:
                ours = {"id": row.id, "digest": row.digest}
                result = ours | {name: reply[name] for name in reply if name != "timings"} | ours
                self._count(result)
                # Half a surrogate pair, as in a file name that is not UTF-8, becomes a JSON escape.
                file.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _key(row_id: Any) -> str:
    """An id as the index holds it: 7 and "7" are one."""
    return ascii(str(row_id))

"""What a run remembers for the next, in a hidden file beside --out. Losing it costs only time."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

TABLES = """
PRAGMA synchronous = OFF;
PRAGMA cache_size = -4000;
CREATE TABLE IF NOT EXISTS facts (subject BLOB PRIMARY KEY, stamp TEXT, value TEXT) WITHOUT ROWID;
"""
WRITES_PER_COMMIT = 1_000


def cache_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.cache")


@contextmanager
def open_cache(out: Path) -> Iterator["Cache"]:
    path = cache_path(out)
    with closing(sqlite3.connect(path if _is_usable(path) else ":memory:")) as database:
        cache = Cache(database, str(path.stat().st_ino) if path.exists() else "")
        try:
            with suppress(sqlite3.Error):
                database.executescript(TABLES)
            yield cache
        finally:
            cache.commit()


def _is_usable(path: Path) -> bool:
    """Try it. One that is damaged is removed, so that the next run starts a new one."""
    try:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(TABLES)
    except sqlite3.OperationalError:  # a full disk, a folder that is read-only, or another run's lock
        return False
    except sqlite3.DatabaseError:
        path.unlink()
    return True


class Cache:
    """Holds a value for each subject, for as long as the subject's stamp stays the same."""

    def __init__(self, database: sqlite3.Connection, identity: str) -> None:
        self.database = database
        self.identity = identity  # of this very file: a copy from elsewhere must not name a model to load
        self._writes = 0

    def get(self, subject: str, stamp: str) -> str | None:
        try:
            if not self.database.in_transaction:
                self.database.execute("BEGIN")  # or each look-up would lock and unlock the file
            found = self.database.execute(
                "SELECT value FROM facts WHERE subject = ? AND stamp = ?", (_bytes(subject), stamp)
            ).fetchone()
        except sqlite3.Error:
            return None
        return found and found[0]

    def put(self, subject: str, stamp: str, value: str) -> None:
        with suppress(sqlite3.Error):
            self.database.execute("REPLACE INTO facts VALUES (?, ?, ?)", (_bytes(subject), stamp, value))
        self._writes += 1
        if not self._writes % WRITES_PER_COMMIT:
            self.commit()

    def notes(self) -> dict[str, Any]:
        """Give what the last run learnt of its model."""
        return json.loads(self.get("notes", self.identity) or "{}")

    def keep_notes(self, notes: dict[str, Any]) -> None:
        self.put("notes", self.identity, json.dumps(notes))

    def commit(self) -> None:
        with suppress(sqlite3.Error):
            self.database.commit()


def _bytes(subject: str) -> bytes:
    return subject.encode(errors="surrogatepass")

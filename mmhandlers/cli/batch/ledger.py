"""Which rows have a result, and what each row of the input needs. It is on disk, so memory stays flat."""

import marshal
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from mmhandlers.cli.batch.records import FINGERPRINTS, PAGES, Record, are_same_kept, kept_of
from mmhandlers.cli.batch.rows import Row
from mmhandlers.cli.batch.source import Source
from mmhandlers.errors import InputError

OUT, JOURNAL = 0, 1
# The rowid of `stored` is the order in which results were written, and that of `asked` is the input's.
TABLES = f"""
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -8000;
CREATE TABLE stored (
    key BLOB PRIMARY KEY, store, position, lines, digest, content_hash, kept, error, {", ".join(FINGERPRINTS)}
);
CREATE TABLE asked (key BLOB PRIMARY KEY, state, is_pending, new_kept);
CREATE TABLE skipped (key BLOB PRIMARY KEY, place);
CREATE TABLE dropped (key BLOB PRIMARY KEY);
CREATE TABLE spoiled (key BLOB PRIMARY KEY);
CREATE TRIGGER spoil BEFORE INSERT ON stored WHEN NEW.error IS NOT NULL AND NEW.store = {JOURNAL} BEGIN
    REPLACE INTO spoiled SELECT key FROM stored WHERE key = NEW.key AND error IS NULL;
END;
"""
STORE = f"REPLACE INTO stored VALUES ({', '.join('?' * (8 + len(FINGERPRINTS)))})"
ASK = "INSERT OR IGNORE INTO asked VALUES (?, ?, ?, ?)"
UNASKED = "key NOT IN (SELECT key FROM asked)"
SETTLED = "key NOT IN (SELECT key FROM asked WHERE is_pending)"
ADDED, CHANGED, KEPT = "added", "changed", "kept"


@dataclass(frozen=True)
class Wishes:
    update: bool = False
    prune: bool = False
    retry_failed: bool = False


class Place(NamedTuple):
    store: int
    position: int
    lines: int
    new_kept: bytes | None  # marshalled, where the kept columns are to be replaced


class Ledger:
    def __init__(self, database: sqlite3.Connection, wishes: Wishes, out: str) -> None:
        self.database = database
        self.wishes = wishes
        self.out = out
        database.executescript(TABLES)

    def load(self, store: int, heads: Iterable[tuple[int, Record]]) -> None:
        """Enter a file's results. Of two for one row, the later counts."""
        self.database.executemany(STORE, (_stored(store, *each) for each in _whole_rows(heads)))

    def enter(self, store: int, position: int, records: list[Record]) -> None:
        self.database.execute(STORE, _stored(store, position, records[0], len(records)))
        self.database.execute("UPDATE asked SET is_pending = 0 WHERE key = ?", (_key(records[0]["id"]),))

    def compare(self, source: Source) -> Iterator[tuple[Row, str]]:
        """Decide what each row of the input needs. Yield those that are skipped, with the reason."""
        execute = self.database.execute
        for row in source.rows():
            key = _key(row.id)
            state, is_pending = (ADDED, True) if row.is_blank else self._need(row, key, source)
            if is_pending and (reason := source.reason_to_skip(row)):
                if row.id is not None:
                    execute("REPLACE INTO skipped VALUES (?, ?)", (key, _key(row.where)))
                yield row, reason
                continue
            new_kept = marshal.dumps(row.kept) if state == CHANGED and not is_pending else None
            if not execute(ASK, (key, state, is_pending, new_kept)).rowcount:
                raise InputError(f"{row.where}: the id {row.id!r} is used twice. Give each row its own.")
        if self.wishes.prune:
            self._refuse_a_stranger(source)
        self._drop_skipped()
        if self.wishes.prune:
            self._drop(UNASKED)
        elif self.wishes.retry_failed:
            self._drop(f"error IS NOT NULL AND {UNASKED}")

    def _need(self, row: Row, key: bytes, source: Source) -> tuple[str, bool]:
        """Give a row's state, and whether the model must answer it."""
        query = "SELECT digest, content_hash, kept, error FROM stored WHERE key = ?"
        if not (found := self.database.execute(query, (key,)).fetchone()):
            return ADDED, True
        digest, content_hash, kept, error = found
        if digest is None or (error is not None and self.wishes.retry_failed):
            return CHANGED, True
        if error is not None and not self.wishes.update:
            return KEPT, False
        if digest != row.digest:
            return self._changed(row.where, row.id, "the row or the options have"), True
        if content_hash is None and self.wishes.update:
            return CHANGED, True
        if content_hash is not None and content_hash != source.content_hash(row):
            return self._changed(row.where, row.id, "a file has gone missing or"), True
        if (kept or row.kept) and not are_same_kept(marshal.loads(kept) if kept else {}, row.kept):
            return self._changed(row.where, row.id, "the columns of --keep have"), False
        return KEPT, False

    def _changed(self, where: str, row_id: Any, subject: str) -> str:
        if not self.wishes.update:
            raise InputError(
                f"{where}: {subject} changed since {self.out} got a result for the id {row_id!r}. Add "
                "--update to replace the results of changed rows, or name another --out."
            )
        return CHANGED

    def _refuse_a_stranger(self, source: Source) -> None:
        """Pruning every result saves nothing over a new file, so it is taken for a slip."""
        if not self._has("stored JOIN asked USING (key)") and (count := self._count("stored")) > 1:
            raise InputError(
                f"--prune would drop all {count} results of {self.out}, as {source.path} has none of their "
                "ids. Check the input and the flags that choose its rows. To start again, delete that file."
            )

    def _drop_skipped(self) -> None:
        """Drop the result of a row that now has nothing that the task can take."""
        is_outdated = f"error IS NULL AND content_hash IS NOT NULL AND {UNASKED}"
        query = f"SELECT key, place FROM stored JOIN skipped USING (key) WHERE {is_outdated}"
        if found := self.database.execute(query).fetchone():
            self._changed(_text(found[1]), _text(found[0]), "the row has")
        if self.wishes.update:
            self._drop(f"key IN (SELECT key FROM skipped) AND {UNASKED}")

    def _drop(self, condition: str, *values: Any) -> None:
        self.database.execute(f"REPLACE INTO dropped SELECT key FROM stored WHERE {condition}", values)
        self.database.execute(f"DELETE FROM stored WHERE {condition}", values)

    def skip(self, row: Row) -> None:
        self.database.execute("DELETE FROM asked WHERE key = ?", (_key(row.id),))
        self._drop("key = ?", _key(row.id))

    def outdate(self, model_fingerprint: str) -> None:
        """Have every row answered again that this model did not answer."""
        others = "SELECT key FROM stored WHERE model_fingerprint IS NOT ?"
        change = f"UPDATE asked SET state = ?, is_pending = 1, new_kept = NULL WHERE key IN ({others})"
        self.database.execute(change, (CHANGED, model_fingerprint))

    def fingerprints(self) -> list[dict[str, str]]:
        """List the different fingerprints of the results that are not about to be replaced."""
        query = f"SELECT DISTINCT {', '.join(FINGERPRINTS)} FROM stored WHERE {SETTLED}"
        found = (zip(FINGERPRINTS, values, strict=True) for values in self.database.execute(query))
        return [each for pairs in found if (each := {name: value for name, value in pairs if value})]

    def is_pending(self, row: Row) -> bool:
        return not row.is_blank and self._has("asked WHERE key = ? AND is_pending", _key(row.id))

    def is_answered(self, row: Row) -> bool:
        return not row.is_blank and self._has("stored WHERE key = ? AND error IS NULL", _key(row.id))

    def replaces_any(self) -> bool:
        return self._has("asked WHERE state = ?", CHANGED) or self._has("dropped")

    def _has(self, rows: str, *values: Any) -> bool:
        return self.database.execute(f"SELECT 1 FROM {rows} LIMIT 1", values).fetchone() is not None

    def pending(self) -> int:
        return self._count("asked WHERE is_pending")

    def _count(self, rows: str, what: str = "COUNT(*)") -> int:
        return int(self.database.execute(f"SELECT {what} FROM {rows}").fetchone()[0])

    def tally(self) -> Counter[str]:
        states = Counter(dict(self.database.execute("SELECT state, COUNT(*) FROM asked GROUP BY state")))
        return states + Counter(
            rows=self._count("stored"),
            lines=self._count("stored", "TOTAL(lines)"),
            failed=self._count("stored WHERE error IS NOT NULL"),
            gone=self._count(f"stored WHERE {UNASKED}"),
            unhashed=self._count("stored WHERE content_hash IS NULL AND error IS NULL"),
            dropped=self._count("dropped"),
        )

    def first_failure(self) -> str:
        query = "SELECT error FROM stored WHERE error IS NOT NULL ORDER BY rowid LIMIT 1"
        return _text(self.database.execute(query).fetchone()[0])

    def spoiled(self) -> Iterator[tuple[str, str]]:
        """Yield the id and error of each row whose good result a failure is about to replace."""
        query = "SELECT key, error FROM spoiled JOIN stored USING (key) WHERE error IS NOT NULL"
        return ((_text(key), _text(error)) for key, error in self.database.execute(query))

    def dropped(self) -> Iterator[str]:
        return (_text(key) for (key,) in self.database.execute("SELECT key FROM dropped"))

    def places(self) -> Iterator[Place]:
        """Yield where each result stands, in their final order. With --update, that is the input's."""
        order = "asked.rowid NULLS LAST, stored.rowid" if self.wishes.update else "stored.rowid"
        query = "SELECT store, position, lines, new_kept FROM stored LEFT JOIN asked USING (key)"
        return map(Place._make, self.database.execute(f"{query} ORDER BY {order}"))


def _whole_rows(heads: Iterable[tuple[int, Record]]) -> Iterator[tuple[int, Record, int]]:
    """Yield each row's position, first record and number of records. One that lacks a page has no digest."""
    for _, run in groupby(heads, lambda each: each[1]["id"]):
        lines = list(run)
        while lines:
            position, head = lines[0]
            count = head.get(PAGES, 1)
            yield position, head if len(lines) >= count else head | {"digest": None}, min(count, len(lines))
            del lines[:count]


def _stored(store: int, position: int, head: Record, lines: int) -> tuple[Any, ...]:
    kept = kept_of(head)
    error = _key(f"row {head['id']!r}: {head['error']}") if "error" in head else None
    marks = (str(head[name]) if head.get(name) else None for name in FINGERPRINTS)
    facts = head["digest"], head.get("content_hash"), marshal.dumps(kept) if kept else None, error
    return _key(head["id"]), store, position, lines, *facts, *marks


def _key(text: Any) -> bytes:
    """Encode an id, so that 7 and "7" are one, or any text that may hold half a surrogate pair."""
    return str(text).encode(errors="surrogatepass")


def _text(key: bytes) -> str:
    return key.decode(errors="surrogatepass")

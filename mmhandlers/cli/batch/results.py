"""--out, and the journal that holds finished rows until --out can be written anew."""

import logging
import marshal
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmhandlers.cli.batch.ledger import JOURNAL, OUT, Ledger, Wishes
from mmhandlers.cli.batch.records import FINGERPRINTS, Record, packed, with_kept
from mmhandlers.cli.batch.stores import journal_path, open_store
from mmhandlers.cli.batch.stores.json_lines import Entry, Fetch, JsonLines, record_in
from mmhandlers.errors import InferenceError, InputError

logger = logging.getLogger(__name__)

FEW_ROWS = 4  # so few may well fail together for reasons of their own


@contextmanager
def open_results(path: Path, wishes: Wishes) -> Iterator["Results"]:
    open_store(path)  # refuses a wrong name before the lock leaves a file
    try:
        # An unnamed database is a temporary file.
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0), closing(sqlite3.connect("")) as index:
            yield Results(path, Ledger(index, wishes, str(path)))
    except Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it, or name another --out.") from None
    except sqlite3.OperationalError as error:
        raise InferenceError(
            f"The temporary index of {path} could not be written: {error}. Free some space in /var/tmp, "
            "or name another folder in TMPDIR."
        ) from None


class Results:
    """New rows are appended to JSON Lines. All else goes through the journal, so --out is never half new."""

    def __init__(self, path: Path, ledger: Ledger) -> None:
        self.out, self.journal = open_store(path), JsonLines(journal_path(path))
        self.ledger = ledger
        self.fingerprints: dict[str, str] = {}  # of this run's model; empty until it has replied
        self._target: JsonLines | None = None
        ledger.load(OUT, self.out.heads())
        ledger.load(JOURNAL, self.journal.heads())

    def hold_to(self, row_id: Any, reply: Mapping[str, Any]) -> None:
        """Refuse a reply that cannot stand beside the others. With --update, a new model outdates them."""
        found = {name: str(reply[name]) for name in FINGERPRINTS if reply.get(name)}
        others = [self.fingerprints]
        if found and not self.fingerprints:
            others = self.ledger.fingerprints()
            if self.ledger.wishes.update and _differing("model_fingerprint", found, others):
                logger.warning("Another model made %s, so all its rows are answered again.", self.out.path)
                self.ledger.outdate(found["model_fingerprint"])
                others, self._target = self.ledger.fingerprints(), self.journal
        self._compare(f"The result of row {row_id!r}", found, others)
        self.fingerprints |= found

    def _compare(self, subject: str, found: Mapping[str, str], others: list[dict[str, str]]) -> None:
        for name, covered in FINGERPRINTS.items():
            if other := _differing(name, found, others):
                flag = "--prune" if self.ledger.wishes.update else "--update"
                way = f" add {flag} to replace them all," * bool(
                    _differing("model_fingerprint", found, others)
                )
                raise InputError(
                    f"{subject} has the {name} {found[name]}, and those in {self.out.path} have {other}, so "
                    f"they cannot be compared. Use the same {covered},{way} or name another --out."
                )

    def append(self, records: list[Record]) -> None:
        """Write one row's records."""
        self.hold_to(records[0]["id"], records[0])
        if self._target is None:
            is_adding = not (self.journal.path.exists() or self.ledger.replaces_any())
            self._target = self.out if is_adding and isinstance(self.out, JsonLines) else self.journal
        position = self._target.append(records if isinstance(self.out, JsonLines) else map(packed, records))
        self.ledger.enter(JOURNAL if self._target is self.journal else OUT, position, records)

    def refuse_ruin(self, good: int) -> None:
        """Keep --out from a run that fails most rows, as with a wrong option or photos that are not there."""
        spoiled = sum(1 for _ in self.ledger.spoiled())
        if spoiled <= max(good, FEW_ROWS):
            return
        _, error = next(self.ledger.spoiled())
        self.journal.replace(lambda: (record for record in self.journal.records() if "error" not in record))
        if not self.journal.path.stat().st_size:
            self.journal.path.unlink()
        raise InputError(
            f"{spoiled} rows that have a result now fail, so {self.out.path} is left as it was. Correct the "
            f"cause and run this again, or name another --out. One is {error}"
        )

    def finish(self) -> None:
        """Write --out anew, if it lacks a result, holds one too many, or is out of order."""
        stored = self.ledger.fingerprints()
        for each in stored:
            self._compare("A result", each, stored)
        is_stale = self.journal.path.exists() or self.ledger.replaces_any()
        if is_stale or any(one.position > other.position for one, other in pairwise(self.ledger.places())):
            with ExitStack() as stack:

                @cache
                def fetcher(store: int) -> Fetch:
                    return stack.enter_context((self.out, self.journal)[store].fetching())

                self.out.replace(lambda: self._entries(fetcher))
            self.journal.path.unlink(missing_ok=True)

    def _entries(self, fetcher: Callable[[int], Fetch]) -> Iterator[Entry]:
        for store, position, lines, new_kept in self.ledger.places():
            for entry in fetcher(store)(position, lines):
                yield entry if new_kept is None else with_kept(record_in(entry), marshal.loads(new_kept))


def _differing(name: str, found: Mapping[str, str], others: list[dict[str, str]]) -> str | None:
    """Give one of the others' fingerprints of this name that is not the one found."""
    return next(
        (each[name] for each in others if name in each and each[name] != found.get(name, each[name])), None
    )

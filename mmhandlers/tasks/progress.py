"""The text of an item that is still being answered."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from mmhandlers.processing.jobs import Generation, Result


@dataclass(frozen=True)
class Joining:
    """How a task makes one text of its jobs' texts."""

    tidy: Callable[[str], str] = str
    separator: str = "\n\n"
    skips_empty: bool = False
    is_live: bool = True  # the start of a job's text, tidied, is sure to be in the reply
    most: int | None = None  # how many jobs count

    def join(self, tidied: Iterable[str]) -> str:
        texts = list(tidied)[: self.most]
        return self.separator.join(filter(None, texts) if self.skips_empty else texts)

    def certain(self, ended: list[str], current: str) -> str:
        """Give the start of the reply's text, while one job still writes. `ended` is already tidy."""
        return self.join([*ended, self.tidy(current)] if self.is_live else ended)


class Progress:
    """Tells the text of an item's jobs in their order, though they run side by side.

    So a call for one job means that those before it ended well, and that their whole text has been told.
    """

    def __init__(self, tell: Callable[[int, str], None], count: int) -> None:
        self._tell = tell
        self._texts = [""] * count
        self._ended: set[int] = set()
        self._current = 0
        self._lock = threading.Lock()

    def wrote(self, index: int, text: str) -> None:
        with self._lock:
            self._texts[index] = text
            if index == self._current:
                self._tell(index, text)

    def ended(self, index: int, future: Future[Result]) -> None:
        result = future.exception() or future.result()
        if not isinstance(result, Generation):
            return
        self.wrote(index, result.text)
        with self._lock:
            self._ended.add(index)
            while self._current in self._ended and self._current + 1 < len(self._texts):
                self._current += 1
                self._tell(self._current, self._texts[self._current])

"""The text of an item that is still being answered."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from mmhandlers.processing.jobs import Generation, Result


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

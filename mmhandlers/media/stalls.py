"""Which downloads get nowhere, and which hosts have stopped answering. All requests share this."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mmhandlers.media.budget import Budget

SHORT_SHARE = 1 / 10  # of a download's time: a silence this long is a stall
STRIKES = 3  # timeouts, with no answer between them, after which a host gets only that share to answer
DOUBT_SECONDS = 60  # for so long; then it gets the whole time again
MOST_HOSTS = 1024
MANY_DOWNLOADS = 256  # each holds two threads and two descriptors


@dataclass(eq=False)
class Download:
    budget: Budget
    heard: float = field(default_factory=time.monotonic)  # when it last got on


class Stalls:
    def __init__(self) -> None:
        self._downloads: set[Download] = set()
        self._timeouts: dict[str, tuple[int, float]] = {}  # by host: how many in a row, and the last's time
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, budget: Budget) -> Iterator[Download]:
        download = Download(budget)
        with self._lock:
            self._downloads.add(download)
        try:
            yield download
        finally:
            with self._lock:
                self._downloads.remove(download)

    @property
    def is_crowded(self) -> bool:
        return len(self._downloads) >= MANY_DOWNLOADS

    def count(self, budget: Budget) -> int:
        """Count a request's stalled downloads."""
        settings = budget.settings
        since = time.monotonic() - SHORT_SHARE * min(settings.fetch_timeout, settings.request_timeout)
        with self._lock:
            return sum(each.budget is budget and each.heard < since for each in self._downloads)

    def patience(self, host: str, usual: float) -> float:
        """Give the seconds in which a host must begin its answer."""
        count, last = self._timeouts.get(host, (0, 0.0))
        return usual * SHORT_SHARE if count >= STRIKES and time.monotonic() < last + DOUBT_SECONDS else usual

    def answered(self, host: str) -> None:
        with self._lock:
            self._timeouts.pop(host, None)

    def timed_out(self, host: str) -> None:
        with self._lock:
            count, _ = self._timeouts.pop(host, (0, 0.0))
            self._timeouts[host] = count + 1, time.monotonic()
            if len(self._timeouts) > MOST_HOSTS:
                del self._timeouts[next(iter(self._timeouts))]


stalls = Stalls()

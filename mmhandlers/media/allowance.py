"""Bound the bytes that all requests together are decoding and preparing.

Nothing can deadlock, because a thread takes them in one order: PREPARING, DECODING, then a worker.
"""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from mmhandlers.media.budget import Budget
from mmhandlers.settings import MB

SMALL_BYTES = 50 * MB  # a request with no more than this to prepare passes a full backlog


class Allowance:
    """Lends up to DECODE_MB, first come, first served. What is larger than that runs alone.

    A further share is lent out of turn, so that a thumbnail does not wait behind a poster.
    """

    def __init__(self, express_share: float = 1 / 4) -> None:
        self.express_share = express_share
        self._lent: Counter[str] = Counter()
        self._holders: Counter[Budget] = Counter()
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, size: int, budget: Budget) -> Iterator[None]:
        capacity, ticket = budget.settings.decode_mb * MB, object()

        def open_lane() -> str | None:
            if self._is_backed_up(size, budget):
                return None
            if self._lent["express"] + size <= capacity * self.express_share:
                return "express"
            fits = not self._lent["main"] or self._lent["main"] + size <= capacity
            return "main" if fits and self._queue[0] is ticket else None

        with self._changed:
            self._queue.append(ticket)
            try:
                lane = budget.wait_for(self._changed, open_lane, self._holders)
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
            self._lent[lane] += size
            self._holders[budget] += 1
        try:
            yield
        finally:
            with self._changed:
                self._lent[lane] -= size
                self._holders -= Counter([budget])
                self._changed.notify_all()

    def _is_backed_up(self, size: int, budget: Budget) -> bool:
        return False


class Preparing(Allowance):
    """Also holds back new work while too much that is prepared waits for an engine."""

    def __init__(self) -> None:
        super().__init__()
        self._backlog: dict[Future[Any], tuple[Budget, float]] = {}

    def count_until_done(self, job: Future[Any], budget: Budget, share: float) -> None:
        """Count a prompt that an engine has taken. The shares of a full backlog come to 1."""
        with self._changed:
            self._backlog[job] = budget, share
            self._holders[budget] += 1
        job.add_done_callback(self._forget)

    def _forget(self, job: Future[Any]) -> None:
        with self._changed:
            self._holders -= Counter([self._backlog.pop(job)[0]])
            self._changed.notify_all()

    def _is_backed_up(self, size: int, budget: Budget) -> bool:
        if size <= SMALL_BYTES and budget not in self._holders:
            return False
        return sum(share for _, share in self._backlog.values()) >= 1


PREPARING = Preparing()  # a prompt's sized images and its tensors
DECODING = Allowance()  # pictures at their full size

_kept: ContextVar[list[ExitStack] | None] = ContextVar("kept", default=None)


@contextmanager
def decoding(size: int, budget: Budget) -> Iterator[None]:
    """Hold `size` bytes of DECODING; inside `until_shrunk`, to the end of that."""
    kept = _kept.get()
    with ExitStack() as stack:
        if not kept:  # a thread that holds some must not wait for more
            stack.enter_context(DECODING.holding(size, budget))
            if kept is not None:
                kept.append(stack.pop_all())
        yield


@contextmanager
def until_shrunk() -> Iterator[None]:
    """Keep a picture's share after it is decoded, while it is still in memory at its full size."""
    kept: list[ExitStack] = []
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for stack in kept:
            stack.close()

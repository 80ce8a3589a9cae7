"""Open a request's items a few at a time and in order, but let others pass those that wait on dead URLs."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from mmhandlers.media.budget import Budget
from mmhandlers.media.loading import SIDE_BY_SIDE
from mmhandlers.media.stalls import stalls

MOST_PASSED = 32  # a server that is merely slow gets no more than five times the usual connections
LOOK_SECONDS = 0.05

T = TypeVar("T")


class Openings(Generic[T]):
    def __init__(self, steps: Iterable[Callable[[], T]], budget: Budget) -> None:
        self.budget = budget
        self._steps = deque(steps)
        self._begun: list[Future[T]] = []
        self._pool = ThreadPoolExecutor(SIDE_BY_SIDE + MOST_PASSED, "mmhandlers-ahead")

    def __bool__(self) -> bool:
        return bool(self._steps or self._begun)

    def take(self) -> list[T]:
        """Wait for the next item. While a download is stalled, give any that is ready, or none."""
        if len(self._steps) == 1 and not self._begun:
            return [self._steps.pop()()]
        while self:
            stalled = stalls.count(self.budget)
            width = SIDE_BY_SIDE + (0 if stalls.is_crowded else min(stalled, MOST_PASSED))
            while self._steps and len(self._begun) < width:
                self._begun.append(self._pool.submit(self._steps.popleft()))
            ready = wait(self._begun if stalled else self._begun[:1], LOOK_SECONDS, FIRST_COMPLETED).done
            if ready:
                first = next(future for future in self._begun if future in ready)
                self._begun.remove(first)
                return [first.result()]
            if stalled:
                break
        return []

    def close(self) -> None:
        self._steps.clear()
        self._begun.clear()
        self._pool.shutdown(wait=False, cancel_futures=True)

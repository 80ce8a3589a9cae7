"""An ordered parallel map that stays only a few steps ahead of its reader, so memory is bounded."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def map_ahead(function: Callable[[In], Out], values: Iterable[In], width: int) -> Generator[Out, None, None]:
    remaining = iter(values)
    first = list(islice(remaining, max(2, width)))
    if len(first) < 2:
        yield from map(function, first)
        return
    pool = ThreadPoolExecutor(width, thread_name_prefix="mmhandlers-ahead")
    try:
        running = deque(pool.submit(function, value) for value in first)
        del first
        while running:
            yield running.popleft().result()
            running.extend(pool.submit(function, value) for value in islice(remaining, 1))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

"""Work on short-lived threads: an ordered map that stays only a few steps ahead, so memory is bounded."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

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


def on_a_passing_thread(function: Callable[..., Out], *arguments: Any) -> Out:
    """Call something that computes with torch, on a thread that then ends.

    A thread that has run torch keeps a team of OpenMP workers for life. With more workers than cores, OpenMP
    puts them to sleep after every operation, and the engine's decode steps take half as long again.
    """
    outcome: Future[Out] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    # A daemon, so that Ctrl-C need not wait for a download.
    threading.Thread(target=run, name="mmhandlers-ahead", daemon=True).start()
    return outcome.result()

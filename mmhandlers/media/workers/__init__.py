"""Run decoders that can abort, hang or balloon in worker processes, with a cap on time and memory.

A decoder is a plain function of a torch-free module. Its arguments, result and errors are pickled, and the
request's Budget works inside it as it does here.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from mmhandlers.media.budget import Budget
from mmhandlers.media.workers.job import Job
from mmhandlers.media.workers.pool import pool

AVAILABLE = os.name == "posix"

T = TypeVar("T")

_in_turn = threading.Lock()  # with no workers: PDFium is not thread-safe, even across documents


def call(budget: Budget, function: Callable[..., T], *arguments: Any, held_bytes: int = 0) -> T:
    """Call a function in a worker.

    Its cap on memory is raised by `held_bytes`, which the caller holds of the shared allowance.
    """
    if not AVAILABLE:
        with _in_turn:
            return function(*arguments)
    (result,) = Job(budget, held_bytes).run(_once, (function, *arguments))
    return result


def stream(budget: Budget, function: Callable[..., Iterable[T]], *arguments: Any) -> Iterator[T]:
    """Yield what a function yields in a worker. The worker is held until the iterator ends or is dropped."""
    if not AVAILABLE:
        yield from function(*arguments)
        return
    yield from Job(budget).run(function, arguments)


def start_early() -> None:
    """Have a worker ready for the first file. It returns at once."""
    if AVAILABLE:
        pool.start_early()


def _once(function: Callable[..., T], *arguments: Any) -> list[T]:
    return [function(*arguments)]

"""The parent's side of one call: hand it to a worker, answer its questions, and hold it to its caps."""

import logging
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable
from contextlib import ExitStack, suppress
from subprocess import TimeoutExpired
from typing import Any

from mmhandlers.errors import InferenceError, LimitError, MediaError, MMHandlersError
from mmhandlers.media.allowance import Allowance
from mmhandlers.media.budget import Budget, Resource
from mmhandlers.media.workers.channel import Channel
from mmhandlers.media.workers.pool import MOST_WORKERS, Worker, pool
from mmhandlers.settings import MB

logger = logging.getLogger(__name__)

LARGE_FILE_BYTES = 1 << 16  # a worker is sent such a file once for all its pages
USUAL_SHARE = 1 / 4  # of the cap on memory; only one worker at a time goes beyond it
BLOATED_BYTES = 200 * MB  # a worker that keeps this much after a job is replaced
LOOK_SECONDS = 0.01

CRASHED = "the decoder crashed on it. Export the file again, or convert it to another format."
KILLED = "The process that was decoding this input was ended from outside, perhaps for memory. Try again."
NO_WORKER = "No process could be started to decode this input. The server's log has the cause."

_beyond_usual = Allowance(express_share=0)


class Job:
    def __init__(self, budget: Budget, held_bytes: int = 0) -> None:
        self.budget = budget
        self.held_bytes = held_bytes
        self.cap = budget.settings.decode_mb * MB
        self._files: dict[Hashable, bytes] = {}
        self._spent: defaultdict[Resource, float] = defaultdict(float)
        self._holds = ExitStack()
        self._is_beyond_usual = self._has_begun = False
        self._heard = self._looked = 0.0

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Generator[Any, None, None]:
        for _ in range(MOST_WORKERS + 1):  # every idle one may have been killed
            self.budget.check_time()
            try:
                self.worker = pool.take(self.budget)
            except OSError as error:
                logger.error("A worker process could not be started: %s", error)
                break
            is_sound = False
            try:
                failure = yield from self._converse(function, arguments)
                is_sound = self._grown_by() < BLOATED_BYTES
            except EOFError:
                if not self._has_begun:
                    continue
                failure = _death(self.worker)
            finally:
                self._let_go(is_sound)
            try:
                if failure:
                    raise failure
                return
            finally:
                del failure  # or it and this frame would keep each other, and the file
        raise InferenceError(NO_WORKER)

    def _converse(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Generator[Any, None, Any]:
        """Yield the worker's results, and return its error, if any."""
        channel = Channel(self.worker.end, self._name, self._find, self._watch)
        channel.send((self.cap + self.held_bytes, self.budget.snapshot()))
        channel.receive()
        self.worker.resting_bytes = self.worker.resting_bytes or self.worker.resident_bytes()
        self._has_begun, self._heard = True, time.monotonic()
        channel.send((function, arguments))
        while True:
            verb, content = channel.receive()
            if verb == "end":
                self._spent.clear()
                return content
            if verb == "result":
                yield content
            elif verb == "file":
                channel.write(self._files[content])
            elif verb != "pulse":
                channel.send(self._settle(verb, *content))
            self._heard = time.monotonic()

    def _settle(self, verb: str, resource: Resource, amount: float) -> tuple[Any, LimitError | None]:
        refusal = None
        try:
            (self.budget.spend if verb == "spend" else self.budget.refund)(resource, amount)
            self._spent[resource] += amount if verb == "spend" else -amount
        except LimitError as error:
            refusal = error.with_traceback(None)
        return self.budget.snapshot()["_spent"], refusal

    def _let_go(self, is_sound: bool) -> None:
        if not is_sound:
            self.worker.stop()
        for resource, amount in self._spent.items():  # what a job that was cut off could not refund itself
            self.budget.refund(resource, amount)
        self._holds.close()
        pool.give_back(self.budget, self.worker if is_sound else None)

    def _watch(self) -> None:
        if (now := time.monotonic()) - self._looked < LOOK_SECONDS:
            return
        self._looked = now
        self.budget.check_time()
        if not self._has_begun:
            return
        if now - self._heard > self.budget.settings.decode_timeout:
            cause = "it takes more than {} seconds to decode"
            raise self.budget.refusal("decode_timeout", cause, "Send a simpler or smaller one")
        beyond = self._grown_by() - self.held_bytes - sum(map(len, self._files.values()))
        if beyond > self.cap:
            cause = "it takes more than {} MB of memory to decode"
            raise self.budget.refusal("decode_mb", cause, "Send a simpler or smaller one")
        if beyond > self.cap * USUAL_SHARE and not self._is_beyond_usual:
            self._wait_for_turn_to_grow()

    def _wait_for_turn_to_grow(self) -> None:
        began, self._is_beyond_usual = time.monotonic(), True
        self.worker.process.send_signal(signal.SIGSTOP)
        self._holds.enter_context(_beyond_usual.holding(self.cap, self.budget))
        self.worker.process.send_signal(signal.SIGCONT)
        self._heard += time.monotonic() - began

    def _grown_by(self) -> int:
        return self.worker.resident_bytes() - self.worker.resting_bytes

    def _name(self, value: Any) -> Hashable | None:
        if isinstance(value, bytes) and len(value) >= LARGE_FILE_BYTES:
            key = (len(value), id(value), hash(value))  # bytes work out their hash once
            self._files[key] = value
            return key
        return "budget" if isinstance(value, Budget) else None

    def _find(self, key: Hashable) -> Any:
        return self.budget if key == "budget" else self._files[key]


def _death(worker: Worker) -> MMHandlersError:
    with suppress(TimeoutExpired):
        worker.process.wait(1)
    status = worker.stop()
    logger.warning("A worker process ended with status %d while it was decoding, and is replaced.", status)
    return InferenceError(KILLED) if -status in (signal.SIGKILL, signal.SIGTERM) else MediaError(CRASHED)

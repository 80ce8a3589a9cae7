"""The worker's side: take jobs from the parent, one at a time, until it ends."""

import ctypes
import importlib
import logging
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mmhandlers.errors import MMHandlersError
from mmhandlers.media.budget import Budget, Resource
from mmhandlers.media.workers.channel import Channel
from mmhandlers.settings import MB

PR_SET_PDEATHSIG = 1
PULSE_SECONDS = 0.25
KEEP_FILES_SECONDS = 1  # for the next page of the same document
STACK_BYTES = 32 * MB  # for each core: codecs start threads, whose stacks count against the hard limit


class ParentsBudget(Budget):
    """Stands for the request's budget. Checks use the totals last heard of; the parent does the spending."""

    def __init__(self, state: dict[str, Any], channel: Channel) -> None:
        vars(self).update(state)
        self._channel = channel
        self._pulsed = time.monotonic()

    def check_time(self) -> None:
        """Tell the parent that the decoder is getting on. The parent keeps the deadline."""
        if time.monotonic() - self._pulsed > PULSE_SECONDS:
            self._channel.send(("pulse", None))
            self._pulsed = time.monotonic()

    def spend(self, resource: Resource, amount: float) -> None:
        self._settle("spend", resource, amount)

    def refund(self, resource: Resource, amount: float) -> None:
        self._settle("refund", resource, amount)

    def _settle(self, verb: str, resource: Resource, amount: float) -> None:
        self._channel.send((verb, (resource, amount)))
        self._spent, refusal = self._channel.receive()
        if refusal:
            raise refusal


class Child:
    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.channel = Channel(end, self._name, self._find)
        self.files: dict[Hashable, bytes] = {}

    def serve(self) -> None:
        waiting = select.poll()
        waiting.register(self.end, select.POLLIN)
        while True:
            if not waiting.poll(KEEP_FILES_SECONDS * 1000):
                self.files.clear()
            most_bytes, state = self.channel.receive()
            _limit_memory(None)
            self.budget = ParentsBudget(state, self.channel)
            self.channel.send(("ready", None))
            self.channel.send(self._work(most_bytes))

    def _work(self, most_bytes: int) -> tuple[str, Exception | None]:
        try:
            function, arguments = self.channel.receive()
            _limit_memory(most_bytes)
            for result in function(*arguments):
                self.channel.send(("result", result))
        except MMHandlersError as error:
            return "end", error.with_traceback(None)
        except MemoryError:
            return "end", MemoryError()
        except Exception:  # a library's own may not pickle
            return "end", RuntimeError(traceback.format_exc())
        return "end", None

    def _name(self, value: Any) -> Hashable | None:
        if isinstance(value, bytes):
            return next((key for key, data in self.files.items() if data is value), None)
        return "budget" if isinstance(value, Budget) else None

    def _find(self, key: Any) -> Any:
        if key == "budget":
            return self.budget
        if key not in self.files:
            self.files.clear()
            self.channel.send(("file", key))
            self.files[key] = self.channel.read_bytes(key[0])
        return self.files[key]


def _limit_memory(most_bytes: int | None) -> None:
    """Set a hard limit well above the cap that the parent enforces, for when the parent is slow to look."""
    if sys.platform == "linux":
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        limit = ceiling
        if most_bytes:
            limit = psutil.Process().memory_info().data + 2 * most_bytes + STACK_BYTES * (os.cpu_count() or 1)
            limit = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


def main(descriptor: int, parent: int) -> None:
    if sys.platform == "linux":  # the kernel then ends us even in native code that holds the GIL
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, not the model's process
    if os.getppid() != parent:  # it ended before that
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    importlib.import_module("mmhandlers.media.loading")  # every decoder, so that no job's caps pay for it
    logging.disable()  # the parent reports; pypdfium2 would print advice on installing it
    with suppress(EOFError, ConnectionError):
        Child(socket.socket(fileno=descriptor)).serve()

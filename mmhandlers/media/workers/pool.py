"""Start, lend and end the worker processes. All handlers of a process share them."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import psutil

from mmhandlers.media.budget import Budget
from mmhandlers.media.workers.channel import Channel

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MOST_WORKERS = max(4, min(CORES, 8))
IDLE_SECONDS = 60  # after which all but one are ended
ROOT = str(Path(__file__).absolute().parents[3])
# It goes first, or a `logging.py` in the model's folder would stand in for the real one.
STANDARD_LIBRARY = str(Path(os.__file__).parent)


class Worker:
    """A new interpreter, never a fork: the parent may hold a CUDA context, and its __main__ is the host's."""

    def __init__(self) -> None:
        self.end, theirs = socket.socketpair()
        paths = [str(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str)]
        variables = {
            "PYTHONPATH": os.pathsep.join([STANDARD_LIBRARY, *(paths if ROOT in paths else [ROOT, *paths])]),
            "OPENBLAS_NUM_THREADS": "1",  # numpy would start one for each core
        }
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which may want its pages finished
            )
        Channel.set_ticking(self.end)
        self.handle = psutil.Process(self.process.pid)
        self.idle_since = time.monotonic()
        self.resting_bytes = 0  # known once it has started

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return self.handle.memory_info().rss
        return 0

    def stop(self) -> int:
        """End it, and give its exit status."""
        self.process.kill()
        self.end.close()
        return self.process.wait()


class Pool:
    """One request gets at most half of the workers, and a free one goes to the request that has fewest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[Worker] = []  # the one used last is at the end
        self._lent: Counter[Budget] = Counter()
        self._waiting: deque[tuple[Budget, object]] = deque()
        self._orders: SimpleQueue[Future[Worker]] = SimpleQueue()
        self._keeper: threading.Thread | None = None

    def take(self, budget: Budget) -> Worker:
        """Lend a worker, for `give_back`. It may turn out to have died."""
        ticket = (budget, object())
        with self._changed:
            self._waiting.append(ticket)
            try:
                budget.wait_for(self._changed, lambda: self._next() is ticket, self._lent)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
            self._lent[budget] += 1
            if self._idle:
                return self._idle.pop()
        try:
            return self._order().result()
        except BaseException:
            self.give_back(budget, None)
            raise

    def give_back(self, budget: Budget, worker: Worker | None) -> None:
        """End a loan. None stands for a worker that was stopped."""
        with self._changed:
            self._lent -= Counter([budget])
            if worker:
                worker.idle_since = time.monotonic()
                self._idle.append(worker)
            self._changed.notify_all()

    def start_early(self) -> None:
        with self._changed, suppress(OSError):  # the first file will meet the error again
            if not self._idle and not self._lent:
                self._idle.append(self._order().result())

    def _next(self) -> tuple[Budget, object] | None:
        if self._lent.total() >= MOST_WORKERS:
            return None
        ticket = min(self._waiting, key=lambda each: self._lent[each[0]])
        return ticket if self._lent[ticket[0]] < MOST_WORKERS // 2 else None

    def _order(self) -> Future[Worker]:
        order: Future[Worker] = Future()
        with self._changed:
            if self._keeper is None:
                self._keeper = threading.Thread(target=self._keep, name="mmhandlers-workers", daemon=True)
                self._keeper.start()
        self._orders.put(order)
        return order

    def _keep(self) -> None:
        """Start every worker. Linux ends one with the thread that started it, so this thread never ends."""
        while True:
            try:
                order = self._orders.get(timeout=IDLE_SECONDS)
            except Empty:
                self._retire()
                continue
            try:
                order.set_result(Worker())
            except Exception as error:
                order.set_exception(error)

    def _retire(self) -> None:
        if self._changed.acquire(blocking=False):  # its holder may be waiting for this thread
            try:
                while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > IDLE_SECONDS:
                    self._idle.pop(0).stop()
            finally:
                self._changed.release()


pool = Pool()
if hasattr(os, "register_at_fork"):  # a fork of the parent has neither its threads nor its children
    os.register_at_fork(after_in_child=lambda: Pool.__init__(pool))

"""The one thread that owns the model, and what it does when a batch fails."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from mmhandlers.engine.cpu.fp16_linear import WeightPacker
from mmhandlers.engine.runners import choose_runner
from mmhandlers.engine.sequence import Row
from mmhandlers.errors import MMHandlersError
from mmhandlers.failures import OutOfMemory, own_error
from mmhandlers.models.base import Model, Prompt
from mmhandlers.models.jobs import Result
from mmhandlers.settings import MB, Settings

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.batch_size = settings.batch_size
        # How much one request may have ready and waiting. A GPU needs many pages at once to be kept busy.
        self.queued_bytes = 4_000 * MB if model.network.device.type == "cuda" else 256 * MB
        self._arrived: list[Row] = []
        self._is_draining = False
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mmhandlers-engine")
        self.runner = self._thread.submit(choose_runner, model, settings).result()
        self.packer = WeightPacker(model.network, settings)
        self._is_warm = False

    def submit(self, prompts: Sequence[Prompt], check_wanted: Callable[[], None]) -> list[Future[Result]]:
        """Queue prompts together, from any thread. A future ends with a result or one of our errors."""
        rows = [Row(self.model, prompt, check_wanted) for prompt in prompts]
        with self._lock:
            self._arrived += rows
            if not self._is_draining:
                self._is_draining = True
                self._thread.submit(self._drain)
        return [row.future for row in rows]

    def _drain(self) -> None:
        waiting: deque[Row] = deque()
        most_rows = self.batch_size
        while True:
            with self._lock:
                waiting = deque(row for row in (*waiting, *self._arrived) if row.still_wanted())
                self._arrived = []
                if not waiting and not self.runner.active:
                    self._is_draining = False
                    break
            began = time.monotonic()
            if error := self._step(waiting, most_rows):
                most_rows = self._recover(error, waiting)
            elif not self.runner.active:  # a batch ended well, so a larger one may
                most_rows = min(most_rows + 1, self.batch_size)
            if self._is_warm:  # an engine that is never idle must finish packing too
                self.packer.pack_for(time.monotonic() - began)
        if not self._is_warm:  # that was the start-up request
            self._is_warm = True
            self._thread.submit(self._pack_while_idle)

    def _pack_while_idle(self) -> None:
        """Queues itself behind any request. At exit the queue refuses it, so the process need not wait."""
        if self.packer.pending:
            self.packer.pack_some()
            self._thread.submit(self._pack_while_idle)

    def _step(self, waiting: deque[Row], most_rows: int) -> MMHandlersError | None:
        try:
            with torch.inference_mode():
                self.runner.step(waiting, most_rows)
        except Exception as error:
            return own_error(error)  # returned, so that the failed step's tensors are freed before the next
        return None

    def _recover(self, error: MMHandlersError, waiting: deque[Row]) -> int:
        """Try again in smaller batches, until the row that fails is alone. Returns the new batch size."""
        rows = [row for row in self.runner.active if not row.done]
        was_alone = len(self.runner.active) <= 1
        if not self.runner.active and waiting:  # it failed before it had taken a row
            rows = [waiting.popleft()]
        self._free_memory()
        # What was just freed may be all that a lone row lacked, so it gets a second try.
        if was_alone and not (
            isinstance(error, OutOfMemory) and any(not row.has_failed_alone for row in rows)
        ):
            for row in rows:
                row.fail(error)
            return self.batch_size
        logger.warning("A batch of %d failed; trying again, in halves if it has them.", len(rows))
        for row in reversed(rows):
            row.has_failed_alone = was_alone
            row.restart()
            waiting.appendleft(row)
        return max(1, len(rows) // 2)

    def _free_memory(self) -> None:
        try:
            self.runner.reset()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
        except Exception:  # a broken CUDA context must not end this thread: callers would wait for ever
            logger.exception("Could not free the failed batch's memory.")
        self.runner.active = []

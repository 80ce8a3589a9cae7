"""The one thread that owns the model, from its start to its end."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from weakref import WeakSet

import torch

from mmhandlers.checkpoint.placement import empty_gpu_cache
from mmhandlers.engine.answers import Answer, answer_for
from mmhandlers.engine.cpu.fp16_linear import WeightPacker
from mmhandlers.engine.faults import DeviceLost
from mmhandlers.engine.sequence import CheckWanted
from mmhandlers.engine.startup.batching import start_batching
from mmhandlers.engine.startup.probes import Batching
from mmhandlers.errors import CLOSED, InferenceError, StartupError
from mmhandlers.network.model import Model
from mmhandlers.processing.builder import Prompt
from mmhandlers.processing.jobs import Result
from mmhandlers.settings import MB, Settings

logger = logging.getLogger(__name__)

CLOSING_SECONDS = 30  # for the pass that is running to end
DYING_SECONDS = 5  # for errors to be sent, and for /health to be seen
LOST = "The server's GPU has failed, and the server is ending so that it is restarted. Try again shortly."


class Engine:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.builder, self.encode = model.builder, model.encode
        is_on_gpu = model.network.device.type == "cuda"
        # How much one request may have ready and waiting. A GPU needs many pages at once to be kept busy,
        # but must not idle until they are all prepared.
        self.queued_bytes, self.group_bytes = (4_000 * MB, 32 * MB) if is_on_gpu else (256 * MB, 128 * MB)
        self.failure: str | None = None  # why it will never answer again
        self._answers: WeakSet[Answer] = WeakSet()
        self._is_warm = False
        self._changed = threading.Condition()
        self._death: threading.Timer | None = None
        started: Future[None] = Future()
        # A daemon, so that nothing it waits for can keep the process from ending.
        self._thread = threading.Thread(
            target=self._live, args=(settings, started), name="mmhandlers-engine", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.close()
            raise

    def submit(self, prompts: Sequence[Prompt], check_wanted: CheckWanted) -> list[Future[Result]]:
        """Queue prompts together, from any thread. A future ends with a result or one of our errors.

        Calls with the same `check_wanted` are one request, and requests take turns.
        """
        answers = [answer_for(self.model, prompt, check_wanted) for prompt in prompts]
        with self._changed:
            if self.failure:
                for answer in answers:
                    answer.fail(InferenceError(self.failure))
            else:
                self._answers.update(answers)
                self.batching.arrivals.append(answers)
                self._changed.notify()
        return [answer.future for answer in answers]

    def close(self) -> None:
        """End the thread and free its memory. What is still running fails."""
        with self._changed:
            self.failure = self.failure or CLOSED
            self._changed.notify()
        if self._thread is not threading.current_thread():
            self._thread.join(CLOSING_SECONDS)
        if self._death:
            self._death.cancel()

    def _live(self, settings: Settings, started: Future[None]) -> None:
        device = self.model.network.device
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self.batching: Batching
                self.batching, self.batch_size = start_batching(self.model, settings)
                self.packer = WeightPacker(self.model, settings)
                started.set_result(None)
                while self._wait_for_work():
                    self._work()
        except BaseException as error:
            if started.done():
                self._die(error)
            else:
                started.set_exception(
                    StartupError(f"The GPU failed at start-up: {error}")
                    if isinstance(error, DeviceLost)
                    else error
                )
        finally:
            self._let_go()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or self.batching.is_busy or self._has_packing())
            return self.failure is None

    def _has_packing(self) -> bool:
        return self._is_warm and bool(self.packer.pending)

    def _work(self) -> None:
        if not self.batching.is_busy:
            return self.packer.pack_some()
        began = time.monotonic()
        with torch.inference_mode():
            self.batching.step()
        if self._is_warm:  # an engine that is never idle must finish packing too
            self.packer.pack_for(time.monotonic() - began)
        self._is_warm |= not self.batching.is_busy  # that was the start-up request

    def _die(self, error: BaseException) -> None:
        """Only a new process gets a new CUDA context. The stock host restarts one that ends."""
        logger.critical(
            "The engine cannot go on, so this process ends in %d s.", DYING_SECONDS, exc_info=error
        )
        with self._changed:
            if self.failure is None:
                self.failure = LOST
                self._death = threading.Timer(DYING_SECONDS, end_process)
                self._death.daemon = True
                self._death.start()

    def _let_go(self) -> None:
        with self._changed:
            answers = list(self._answers)
        for answer in answers:
            answer.fail(InferenceError(self.failure))
        vars(self).pop("batching", None)
        self.model.decoder = None  # the two refer to each other, so the weights would wait for the collector
        empty_gpu_cache()


def end_process() -> None:
    os._exit(1)  # the usual exit would wait for threads, and call into CUDA

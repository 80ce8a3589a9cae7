"""The fast path's loop: schedule, run, sample, collect. Sequences join and leave between steps."""

import logging
import time
from collections import deque
from typing import Any, cast

from mmhandlers.engine.answers import Answer, TextAnswer
from mmhandlers.engine.faults import diagnose
from mmhandlers.engine.generate import PaddedBatching
from mmhandlers.engine.model_runner import ModelRunner, Readout
from mmhandlers.engine.pauses import Abandoned, pausing
from mmhandlers.engine.scheduler import Scheduler
from mmhandlers.engine.sequence import CheckWanted, Chunk, requests_of
from mmhandlers.engine.steps import Budgets, Encode, Forward, Step
from mmhandlers.errors import MMHandlersError, OutOfMemory, detached

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 0.2  # of a tower call, after which other requests get as long as it has had


class ContinuousBatching:
    def __init__(self, runner: ModelRunner, budgets: Budgets, overflow: PaddedBatching) -> None:
        """`overflow` takes the sequences that are too long for the runner's cache."""
        self.runner = runner
        self.scheduler = Scheduler(runner.recurrent or runner.cache, budgets, runner.drafting)
        self.overflow = overflow
        self.arrivals: deque[list[Answer]] = deque()  # any thread may append
        self._in_flight: Readout | None = None
        self._served: frozenset[CheckWanted] = frozenset()
        self._resumed = 0.0  # when the tower's turn began

    @property
    def is_busy(self) -> bool:
        return bool(self.arrivals or self._in_flight) or self.scheduler.is_busy or self.overflow.is_busy

    @property
    def served(self) -> frozenset[CheckWanted]:
        return self._served | self.overflow.served if self.scheduler.is_busy else self.overflow.served

    def step(self) -> None:
        if self.overflow.is_busy:
            self.overflow.step(between_tokens=self._step)
        self._step()

    def _step(self, paused: Encode | None = None) -> Step | None:
        if self._in_flight and self._in_flight.has_drafts:  # where its sequences stand is not known yet
            self._collect()
        self._take_arrivals()
        step = self.scheduler.schedule(self._in_flight is not None, paused)
        if too_long := self.scheduler.admission.too_long:
            logger.warning(
                "A sequence of %d tokens is longer than the KV cache, so it runs slowly, in the memory "
                "left beside it. MMHANDLERS_BATCH_MB sets the cache's size.",
                too_long[0].length,
            )
            self.overflow.arrivals.append(cast(list[Answer], too_long.copy()))
            too_long.clear()
        if step is None:
            self._collect()
        elif error := self._attempt(step, paused):
            self._recover(step, error)
        elif paused or not self.runner.overlaps:
            self._collect()
        return step

    def _take_arrivals(self) -> None:
        while self.arrivals:
            for answer in self.arrivals.popleft():
                self.scheduler.add(answer)

    def _attempt(self, step: Step, paused: Encode | None) -> MMHandlersError | None:
        """Launch a step, or return why it failed."""
        began, self._served = time.monotonic(), requests_of(step.sequences)
        try:
            if isinstance(step, Encode):
                self._encode(step, gives_way=paused is None)
            else:
                self._forward(step)
        except Abandoned:
            return None
        except Exception as failure:
            return diagnose(failure, self.runner.model.network)
        self.scheduler.launched(step, time.monotonic() - began)
        return None

    def _forward(self, step: Forward) -> None:
        hidden = self.runner.forward(step)
        # The GPU is busy meanwhile, and sampling then knows every earlier token: a schema needs that.
        self._collect()
        self._in_flight = self.runner.read_out(step.chunks, hidden)

    def _encode(self, step: Encode, gives_way: bool) -> None:
        spans = [span for _, span in step.media]
        if self.runner.encoder_cache.recall(spans):
            return
        self._collect()
        if gives_way:
            self._resumed = time.monotonic()
        with pausing(lambda: self._pause(step, gives_way)):
            self.runner.encoder_cache.encode(spans, self.runner.tower)

    def _pause(self, step: Encode, gives_way: bool) -> None:
        if not any(sequence.still_wanted() for sequence in step.sequences):
            raise Abandoned
        self._take_arrivals()
        if not gives_way or not self.scheduler.has_others_than(step):
            return
        if step.size > self.scheduler.budgets.shared_prefill_tokens:
            self.runner.catch_up()  # or the whole call would be queued ahead of the others
        if (began := time.monotonic()) < self._resumed + PAUSE_SECONDS:
            return
        until = began + (began - self._resumed)
        while (taken := self._step(paused=step)) and (isinstance(taken, Encode) or time.monotonic() < until):
            pass
        ended, self._served = time.monotonic(), requests_of(step.sequences)
        self._resumed = ended + max(0, ended - until)  # what the others overran, the tower has to itself

    def _collect(self) -> None:
        readout, self._in_flight = self._in_flight, None
        if readout is None:
            return
        try:
            values = readout.wait()
        except Exception as failure:
            error = diagnose(failure, self.runner.model.network)
            for chunk in (chunk for group in readout.groups for chunk in group):
                chunk.sequence.fail(error)
            return
        for chunk, value in values:
            chunk.sequence.unread -= chunk.is_last
            try:
                if not chunk.sequence.done and _accept(chunk, value):
                    self.scheduler.verified(chunk)
            except Exception as failure:
                chunk.sequence.fail(detached(failure))

    def _recover(self, step: Step, error: MMHandlersError) -> None:
        """Try again in smaller steps, until the sequence that fails is alone."""
        self._collect()
        lacks_memory = isinstance(error, OutOfMemory)
        if self.scheduler.back_off(step, lacks_memory):
            logger.warning("A step of %d tokens failed; trying again in halves.", step.size)
            return
        (sequence,) = step.sequences
        if lacks_memory and not sequence.has_failed_alone:  # what the caches hold may be all that it lacks
            sequence.has_failed_alone = True
            self.runner.free_memory()
        else:
            sequence.fail(error)


def _accept(chunk: Chunk, value: Any) -> bool:
    if chunk.draft:
        return cast(TextAnswer, chunk.sequence).accept_checked(value, chunk.draft)
    answer = cast(Answer, chunk.sequence)
    return answer.accept(value) if chunk.is_last else bool(value) or answer.fail_as_not_finite()

"""The one way of a request: items, their media, jobs, prompts, results, replies."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from mmhandlers.errors import DeadlineError, InputError, LimitError, MMHandlersError, detached
from mmhandlers.media.ahead import map_ahead, on_a_passing_thread
from mmhandlers.media.budget import Budget
from mmhandlers.media.loading import SIDE_BY_SIDE, Loader
from mmhandlers.payload.request import Item
from mmhandlers.processing.builder import Prompt
from mmhandlers.processing.jobs import Generation, Job, Result
from mmhandlers.tasks.base import Outcome, Task
from mmhandlers.tasks.progress import Progress

ENCODERS = 2

T = TypeVar("T")


class AnyEngine(Protocol):
    """What a request needs of the local engine, or of a backend's."""

    batch_size: int
    queued_bytes: int
    group_bytes: int

    @property
    def encode(self) -> Callable[[Job], Prompt]: ...

    def submit(self, prompts: Sequence[Prompt], check_wanted: Callable[[], None]) -> list[Future[Result]]: ...


@dataclass
class _Work:
    """One item of the request, and what has become of it so far."""

    item: Item | MMHandlersError
    jobs: list[Job] = field(default_factory=list)
    results: dict[int, Future[Result] | MMHandlersError] = field(default_factory=dict)
    media_seconds: float = 0.0
    progress: Progress | None = None


class Run:
    """Answers the items of one request.

    `on_text` is told an item, the index of a job and that job's text so far. It runs on the engine's thread,
    so it must be quick. Only the outcome is sure to hold the last of the text.
    """

    def __init__(
        self,
        task: Task,
        engine: AnyEngine,
        budget: Budget,
        on_text: Callable[[Item, int, str], None] | None = None,
    ) -> None:
        self.on_text = on_text
        self.task = task
        self.engine = engine
        self.budget = budget
        self.started = time.perf_counter()
        self._queued: dict[Future[Result], int] = {}

    def answer(self, items: Iterable[Item | InputError]) -> list[Outcome]:
        works = [_Work(item) for item in items]
        try:
            loaded = map_ahead(self._load, works, SIDE_BY_SIDE)
            jobs = ((work, index) for work in loaded for index in range(len(work.jobs)))
            for group in self._groups(map_ahead(self._encode, jobs, ENCODERS)):
                self._submit(group)
            wait(self._queued)
            return [self._attempt(self._finish, work) for work in works]
        finally:
            self.budget.deadline = 0  # after an interrupt, this is what frees the engine

    def _attempt(self, step: Callable[..., T], *arguments: Any) -> T | MMHandlersError:
        try:
            return step(*arguments)
        except Exception as error:
            return detached(error)

    def _check_time(self) -> None:
        try:
            self.budget.check_time()
        except LimitError as error:
            raise DeadlineError(f"Out of time: {error}") from None

    def _load(self, work: _Work) -> _Work:
        began = time.perf_counter()
        if isinstance(work.item, Item):
            prepared = self._attempt(self._prepare, work.item)
            work.item, work.jobs = (prepared, []) if isinstance(prepared, MMHandlersError) else prepared
        if self.on_text and isinstance(work.item, Item):
            work.progress = Progress(partial(self.on_text, work.item), len(work.jobs))
        work.media_seconds += time.perf_counter() - began
        return work

    def _prepare(self, item: Item) -> tuple[Item, list[Job]]:
        self._check_time()
        loader = Loader(self.task.model.intake, self.budget)
        messages = loader.load(item.messages)
        item = replace(item, messages=messages, warnings=(*item.warnings, *loader.warnings))
        return item, list(self.task.prepare(item))

    def _encode(self, job: tuple[_Work, int]) -> tuple[_Work, int, Prompt | MMHandlersError]:
        work, index = job
        began = time.perf_counter()
        prompt = self._attempt(self._check_time) or on_a_passing_thread(
            self._attempt, self.engine.encode, work.jobs[index]
        )
        if isinstance(prompt, LimitError):  # a decoder that ran out of time says so in its own way
            prompt = self._attempt(self._check_time) or prompt
        work.media_seconds += time.perf_counter() - began
        return work, index, prompt

    def _groups(
        self, encoded: Iterable[tuple[_Work, int, Prompt | MMHandlersError]]
    ) -> Iterator[list[tuple[_Work, int, Prompt]]]:
        """Prompts reach the engine a batch at a time, or it would start on the first one alone."""
        group, size = [], 0
        for work, index, prompt in encoded:
            if isinstance(prompt, MMHandlersError):
                work.results[index] = prompt
                continue
            if work.progress:
                prompt = replace(prompt, on_text=partial(work.progress.wrote, index))
            group.append((work, index, prompt))
            size += prompt.nbytes
            if len(group) >= self.engine.batch_size or size >= self.engine.group_bytes:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _submit(self, group: list[tuple[_Work, int, Prompt]]) -> None:
        """Returns when there is room for another group, which is then prepared while this one runs."""
        futures = self.engine.submit([prompt for _, _, prompt in group], self._check_time)
        for (work, index, prompt), future in zip(group, futures, strict=True):
            work.results[index] = future
            self._queued[future] = prompt.nbytes
            if work.progress:
                future.add_done_callback(partial(work.progress.ended, index))
        group.clear()
        while (
            len(self._queued) > self.engine.batch_size
            or sum(self._queued.values()) > self.engine.queued_bytes
        ):
            for future in wait(self._queued, return_when=FIRST_COMPLETED).done:
                del self._queued[future]

    def _finish(self, work: _Work) -> dict[str, Any]:
        item = work.item
        if isinstance(item, MMHandlersError):
            raise item
        outcomes: list[Any] = [_outcome(work.results[index]) for index in range(len(work.jobs))]
        results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
        if len(results) < len(outcomes) and not (results and self.task.keeps_partial_results):
            raise next(outcome for outcome in outcomes if not isinstance(outcome, Result))
        reply = dict(self.task.finish(item, outcomes))
        warnings = [
            *item.warnings,
            *reply.pop("warnings", ()),
            *(text for each in results for text in each.warnings),
        ]
        if item.options.details:
            timings = {
                "media_seconds": work.media_seconds,
                "total_seconds": time.perf_counter() - self.started,
            }
            details = _describe(results) | {
                "timings": {name: round(value, 4) for name, value in timings.items()}
            }
            reply |= {name: value for name, value in details.items() if name not in reply}
        return reply | ({"warnings": list(dict.fromkeys(warnings))} if warnings else {})


def _outcome(pending: Future[Result] | MMHandlersError) -> Result | BaseException:
    return pending.exception() or pending.result() if isinstance(pending, Future) else pending


def _describe(results: list[Result]) -> dict[str, Any]:
    generations = [result for result in results if isinstance(result, Generation)]
    given: dict[str, list[Any]] = {}
    for result in results:
        for name, values in result.given.items():
            if values:
                given.setdefault(name, []).extend(values)
    usage = {
        "prompt_tokens": sum(result.prompt_tokens for result in results),
        "completion_tokens": sum(result.completion_tokens for result in generations),
    }
    reason = next((each.finish_reason for each in generations if each.finish_reason != "stop"), "stop")
    return {**({"finish_reason": reason} if generations else {}), "usage": usage, "given": given}

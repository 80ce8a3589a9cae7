"""A loaded task, model and engine: what the handler, the command line and the server all call."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.checkpoint.placement import Placement, choose_device, free_unused_memory
from mmhandlers.engine.engine import DeviceThread, Engine
from mmhandlers.errors import InferenceError, MMHandlersError, StartupError
from mmhandlers.media import workers
from mmhandlers.media.ahead import on_a_passing_thread
from mmhandlers.media.budget import Budget
from mmhandlers.models.registry import family_of
from mmhandlers.network.predictor import Predictor
from mmhandlers.payload.request import Item, Request, read_request
from mmhandlers.pipeline.identity import model_fingerprint
from mmhandlers.pipeline.run import Run
from mmhandlers.processing.builder import PromptBuilder
from mmhandlers.processing.jobs import AnyJob
from mmhandlers.remote.connect import connect
from mmhandlers.remote.engine import RemoteEngine
from mmhandlers.settings import Settings, load_settings
from mmhandlers.tasks.base import Outcome, Task, blaming, mark_unsupported
from mmhandlers.tasks.choice import choose_task_and_weights
from mmhandlers.tasks.registry import helper_files

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, location: str, **overrides: Any) -> None:
        """`location` is a folder, a name on the Hub, or empty; `overrides` are settings."""
        began = time.perf_counter()
        folder = Path(location) if location and Path(location).is_dir() else None
        if location and folder is None:
            overrides = {"model_id": location, **overrides}
        self.settings = settings = load_settings(folder, **overrides)
        task_type, files = choose_task_and_weights(folder, settings)
        helpers = helper_files(task_type, folder, settings)
        workers.start_early()
        self.engine, predictors, where = on_a_passing_thread(
            _start_engine, task_type, files, helpers, settings
        )
        self.close = weakref.finalize(self, self.engine.close)  # also when it is dropped, and at exit
        try:
            _choose_reading(task_type, self.engine.builder, settings)
            self.task = _start_task(task_type, self.engine.builder, settings)
            model = self.engine.served_name if isinstance(self.engine, RemoteEngine) else None
            self.fingerprint = model_fingerprint(self.task, model or self.engine.builder.digest())
            self._warm_up(self.engine.builder.source, self.engine.builder.warm_up_jobs())
            for predictor in predictors.values():
                self._warm_up(predictor.source, [predictor.warm_up_job()])
        except BaseException:
            self.close()
            raise
        logger.info(
            "Ready: task=%s model=%s %s load_seconds=%.1f",
            task_type.name,
            files.source,
            where,
            time.perf_counter() - began,
        )

    def reply(self, body: Any, budget: Budget) -> Any:
        """The whole way, from a body to the task's reply."""
        request = self.read(body)
        return self.write(request, self.answer(request, budget))

    def write(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        """Put a request's outcomes into the task's reply."""
        with blaming(self.task):
            return mark_unsupported(self.task, request, self.task.reply(request, outcomes))

    def read(self, body: Any) -> Request:
        with blaming(self.task):  # its options may have validators
            return read_request(body, self.task.dialect, self.task.options, self.settings)

    def answer(
        self, request: Request, budget: Budget, on_text: Callable[[Item, int, str], None] | None = None
    ) -> list[Outcome]:
        """One outcome for each item. Setting `budget.deadline` to 0, from any thread, abandons the work.

        `on_text` is told an item, the index of one of its jobs, and the next piece of that job's text.
        """
        outcomes = Run(self.task, self.engine, budget, on_text).answer(request.items)
        if self.engine.failure:  # no fault of the items: a batch must stop here, not mark them as failed
            raise InferenceError(self.engine.failure)
        for item, outcome in zip(request.items, outcomes, strict=True):
            if isinstance(item, Item) and item.options.details and isinstance(outcome, dict):
                outcome.setdefault("model_fingerprint", self.fingerprint)
        return outcomes

    def _warm_up(self, source: str, jobs: Sequence[AnyJob]) -> None:
        """Run one job, so that a model that cannot answer fails now and not at a user's first request."""
        try:
            prompts = [on_a_passing_thread(self.engine.encode, job) for job in jobs]
            for future in self.engine.submit(prompts, lambda: None):
                future.result()
        except MMHandlersError as error:
            raise StartupError(f"{source} loaded, but failed its first request. {error}") from error


def _choose_reading(task: type[Task], builder: PromptBuilder, settings: Settings) -> None:
    """Vectors are stored, so they get corrected media only on request. A reranker gives none."""
    if task.model_kind == "embedding" and not getattr(builder, "reranks", False):
        builder.intake = replace(builder.intake, as_viewed=settings.embed_as_viewed)


def _start_task(task: type[Task], builder: PromptBuilder, settings: Settings) -> Task:
    try:
        return task(builder, settings)
    except MMHandlersError:
        raise
    except Exception as error:
        raise StartupError(
            f"The task {task.name} failed to start: {type(error).__name__}: {error}"
        ) from error


def _start_engine(
    task: type[Task], files: ModelFiles, helpers: dict[str, ModelFiles], settings: Settings
) -> tuple[Engine | RemoteEngine, dict[str, Predictor], str]:
    """Load the models and start their engine. The last value says where the main one runs."""
    if settings.backend_url:
        remote = connect(task, files, settings)
        predictors = {}
        if helpers:
            device = choose_device(settings.device)
            predictors = _load_helpers(helpers, device, settings)
            remote.helpers = DeviceThread(device, predictors)
        return remote, predictors, f"backend={remote.client.address}"
    family = family_of(files, task.model_kind)
    placement = family.placement(settings, task.prefers_float16)
    if placement.device.type == "cuda" and torch.cuda.memory_reserved(placement.device):
        free_unused_memory()  # or what an earlier handler left would count as taken
    model = family.load(Checkpoint(files, placement, settings, settings.quantize), task.model_kind)
    # Some configs allow far more than memory does.
    model.builder.context = min(model.builder.context, settings.max_context)
    dtype = str(model.network.dtype).removeprefix("torch.")
    predictors = _load_helpers(helpers, model.network.device, settings)  # the KV cache takes what is left
    return Engine(model, settings, predictors), predictors, f"device={model.network.device} dtype={dtype}"


def _load_helpers(
    helpers: dict[str, ModelFiles], device: torch.device, settings: Settings
) -> dict[str, Predictor]:
    placement = Placement(device, torch.float32)  # they are small, and a detector's boxes need the precision
    return {name: Predictor(name, Checkpoint(files, placement, settings)) for name, files in helpers.items()}

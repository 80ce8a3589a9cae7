"""A loaded task, model and engine: what the handler, the command line and the server all call."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmhandlers.engine.engine import Engine
from mmhandlers.errors import MMHandlersError, StartupError
from mmhandlers.media.budget import Budget
from mmhandlers.models.kinds import LOADERS
from mmhandlers.models.loading import Checkpoint
from mmhandlers.models.placement import choose_placement
from mmhandlers.payload.request import Item, Request, read_request
from mmhandlers.pipeline import Run
from mmhandlers.settings import load_settings
from mmhandlers.tasks.base import Outcome
from mmhandlers.tasks.choice import choose_task_and_weights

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
        placement = choose_placement(settings.device, settings.dtype, task_type.prefers_float16)
        model = LOADERS[task_type.model_kind](Checkpoint(files, placement, settings, settings.quantize))
        self.task = task_type(model, settings)
        self.engine = Engine(model, settings)
        self._warm_up()
        logger.info(
            "Ready: task=%s model=%s device=%s dtype=%s load_seconds=%.1f",
            task_type.name,
            files.source,
            model.network.device,
            str(model.network.dtype).removeprefix("torch."),
            time.perf_counter() - began,
        )

    def read(self, body: Any) -> Request:
        return read_request(body, self.task.dialect, self.task.options, self.settings)

    def answer(
        self, request: Request, budget: Budget, on_text: Callable[[Item, int, str], None] | None = None
    ) -> list[Outcome]:
        """One outcome for each item. Setting `budget.deadline` to 0, from any thread, abandons the work.

        `on_text` is told an item, the index of one of its jobs, and that job's answer so far.
        """
        streaming: tuple[Any, ...] = (on_text,) if on_text else ()
        return Run(self.task, self.engine, budget, *streaming).answer(request.items)

    def _warm_up(self) -> None:
        """A model that cannot answer must fail now, not at a user's first request."""
        model = self.engine.model
        try:
            self.engine.warm_up([model.encode(job) for job in model.warm_up_jobs()])
        except MMHandlersError as error:
            raise StartupError(f"{model.source} loaded, but failed its first request. {error}") from error

"""The class that the host loads."""

import logging
import os
import time
from pathlib import Path
from typing import Any

from mmhandlers.engine.engine import Engine
from mmhandlers.errors import MMHandlersError, StartupError
from mmhandlers.media.budget import Budget
from mmhandlers.models.kinds import LOADERS
from mmhandlers.models.loading import Checkpoint
from mmhandlers.models.placement import choose_placement
from mmhandlers.payload.request import read_request
from mmhandlers.pipeline import Run
from mmhandlers.settings import load_settings
from mmhandlers.tasks.choice import choose_task_and_weights

logger = logging.getLogger(__name__)


class EndpointHandler:
    """Loads the model for one task, then answers request bodies. It may be called from several threads.

    `path` is the model's folder, or its name on the Hub. Keyword arguments are settings, and win over the
    environment and mmhandlers.json: EndpointHandler("org/model", task="ocr", max_pixels=1_000_000).
    """

    def __init__(
        self, path: str | os.PathLike[str] = "", *, model_dir: str | os.PathLike[str] = "", **settings: Any
    ) -> None:
        began = time.perf_counter()
        location = os.fspath(path or model_dir)
        folder = Path(location) if location and Path(location).is_dir() else None
        if location and folder is None:
            settings = {"model_id": location, **settings}
        self._settings = load_settings(folder, **settings)
        task_type, files = choose_task_and_weights(folder, self._settings)
        placement = choose_placement(self._settings.device, self._settings.dtype, task_type.prefers_float16)
        model = LOADERS[task_type.model_kind](Checkpoint(files, placement, self._settings))
        self._task = task_type(model, self._settings)
        self._engine = Engine(model, self._settings)
        self._warm_up()
        logger.info(
            "Ready: task=%s model=%s device=%s dtype=%s load_seconds=%.1f",
            task_type.name,
            files.source,
            model.network.device,
            str(model.network.dtype).removeprefix("torch."),
            time.perf_counter() - began,
        )

    def __call__(self, data: Any) -> Any:
        """Answer one request body. Bad input raises an InputError, which is a ValueError."""
        task = self._task
        budget = Budget(self._settings)
        request = read_request(data, task.dialect, task.options, self._settings)
        return task.reply(request, Run(task, self._engine, budget).answer(request.items))

    def _warm_up(self) -> None:
        """A model that cannot answer must fail now, not at a user's first request."""
        model = self._engine.model
        try:
            for future in self._engine.submit(
                [model.encode(job) for job in model.warm_up_jobs()], lambda: None
            ):
                future.result()
        except MMHandlersError as error:
            raise StartupError(f"{model.source} loaded, but failed its first request. {error}") from error

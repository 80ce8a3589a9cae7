"""The class that the host loads."""

import os
import sys
from typing import Any, Self

from mmhandlers.checkpoint.placement import empty_gpu_cache, free_unused_memory
from mmhandlers.errors import CLOSED, InferenceError
from mmhandlers.media.budget import Budget
from mmhandlers.service import Service


class EndpointHandler:
    """Loads the model for one task, then answers request bodies. It may be called from several threads.

    `path` is the model's folder, or its name on the Hub. Keyword arguments are settings, and win over the
    environment and mmhandlers.json: EndpointHandler("org/model", task="ocr", max_pixels=1_000_000).
    """

    def __init__(
        self, path: str | os.PathLike[str] = "", *, model_dir: str | os.PathLike[str] = "", **settings: Any
    ) -> None:
        self._service = Service(os.fspath(path or model_dir), **settings)

    def __call__(self, data: Any) -> Any:
        """Answer one request body. Bad input raises an InputError, which is a ValueError."""
        if (service := vars(self).get("_service")) is None:
            raise InferenceError(CLOSED)
        return service.reply(data, Budget(service.settings))

    def close(self) -> None:
        """Free the model's threads and memory, as dropping the handler does. Running requests fail."""
        if service := vars(self).pop("_service", None):
            service.close()
            del service
            free_unused_memory()

    def __del__(self) -> None:
        # The service closes when its last user lets go. Only then can torch give its memory back.
        if vars(self).pop("_service", None) and not sys.is_finalizing():
            empty_gpu_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""The class that the host loads."""

import os
from typing import Any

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
        return self._service.reply(data, Budget(self._service.settings))

"""Tell one deployment's results from another's, whatever its task."""

import hashlib
import json

from mmhandlers.tasks.base import Task

# Results store the digest, so a setting may join these only while it is left out at its default.
# The dtype and an embedder's image sizes are not among them: a query may differ from its index in those.
EMBEDDING_SETTINGS = ("embedding_recipe", "instruction")
TEXT_SETTINGS = ("quantize", "max_pixels", "pdf_dpi", "layout_model", "jpeg_draft", "int8_arithmetic")


def model_fingerprint(task: Task, model: str) -> str:
    """Digest the task, `model` (a digest of its files, or its name on a backend) and their settings."""
    names = EMBEDDING_SETTINGS if task.model_kind == "embedding" else TEXT_SETTINGS
    settings = task.settings.model_dump(include={*names}, exclude_defaults=True)
    if settings.get("embedding_recipe") == "existing":
        del settings["embedding_recipe"]
    facts = {"task": task.name, "model": model, "settings": settings}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

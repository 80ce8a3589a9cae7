"""Find a task by name: one of ours, an installed entry point, or module:Class."""

import inspect
import sys
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name

from mmhandlers.errors import StartupError
from mmhandlers.tasks.audio_chat import AudioTask
from mmhandlers.tasks.base import Task
from mmhandlers.tasks.chat import ChatTask
from mmhandlers.tasks.embedding import EmbeddingTask
from mmhandlers.tasks.ocr import OcrTask
from mmhandlers.tasks.projector_vqa import ProjectorTask

ENTRY_POINT_GROUP = "mmhandlers.tasks"
BUILT_IN: dict[str, type[Task]] = {
    task.name: task for task in (EmbeddingTask, ChatTask, ProjectorTask, AudioTask, OcrTask)
}


def task_names() -> str:
    return ", ".join({**BUILT_IN, **_installed()})


def find_task(name: str, folder: Path | None) -> type[Task]:
    if _plain(name) in BUILT_IN:
        return BUILT_IN[_plain(name)]
    target = name if ":" in name else _installed().get(_plain(name))
    if target is None:
        raise StartupError(
            f"Unknown TASK '{name}'. Use one of {task_names()}, or module:Class for a task of your own."
        )
    beside = str((folder or Path()).absolute())
    if ":" in name and beside not in sys.path:
        sys.path.append(beside)
    try:
        task = resolve_name(target)
    except Exception as error:
        raise StartupError(
            f"Could not import the task '{target}' ({type(error).__name__}: {error}). "
            "Its file belongs beside handler.py."
        ) from error
    if not (isinstance(task, type) and issubclass(task, Task)) or inspect.isabstract(task):
        raise StartupError(
            f"'{target}' should be a subclass of mmhandlers.tasks.Task, with prepare and finish."
        )
    return task


def _installed() -> dict[str, str]:
    return {_plain(point.name): point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")

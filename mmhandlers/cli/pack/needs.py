"""Choose the lines of requirements.txt that one task, model and settings need."""

from itertools import groupby

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.cli.pack.originals import REQUIREMENTS, top_file
from mmhandlers.errors import StartupError
from mmhandlers.processing.reading import DOCTAGS_OPENING
from mmhandlers.settings import Settings
from mmhandlers.tasks.base import Task
from mmhandlers.tasks.ocr import OcrTask


def requirements_for(task: type[Task], files: ModelFiles, settings: Settings) -> str:
    needed = {
        "llguidance": task.model_kind != "embedding",
        "docling-core": issubclass(task, OcrTask) and _may_write_doctags(files),
        "silero-vad": task.model_kind == "audio",
        "bitsandbytes": settings.quantize is not None,
    }
    kept: list[str] = []
    for line in top_file(REQUIREMENTS).decode().splitlines():
        if needed.get(line.partition("==")[0], True):
            kept.append(line)
        elif kept[-1].startswith("#"):
            kept.pop()  # the comment that says what it is for
    return "".join(f"{line}\n" for line, _ in groupby(kept))


def _may_write_doctags(files: ModelFiles) -> bool:
    """True too when the model is out of reach: a spare package costs less than a failed start."""
    try:
        vocabulary = files.base().text("tokenizer.json")
    except StartupError:
        return True
    return not vocabulary or DOCTAGS_OPENING in vocabulary

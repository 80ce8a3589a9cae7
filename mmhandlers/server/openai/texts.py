"""The text of a task's reply, and how much of it is certain while the model still writes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mmhandlers.media.parts import Picture, parts_of
from mmhandlers.payload.request import Item
from mmhandlers.tasks.audio_chat import AudioTask
from mmhandlers.tasks.base import Task
from mmhandlers.tasks.chat import ChatTask
from mmhandlers.tasks.ocr import OcrTask
from mmhandlers.tasks.projector_vqa import ProjectorTask

DETAILS = ("finish_reason", "usage", "given", "timings", "warnings")


def text_of(reply: Mapping[str, Any]) -> str:
    """A task of your own may reply with no text; its whole reply is then the text, as JSON."""
    output = reply.get("output")
    only = output[0] if isinstance(output, list) and len(output) == 1 else None
    for text in (reply.get("generated_text"), reply.get("answer"), only):
        if isinstance(text, str):
            return text
    return json.dumps({key: reply[key] for key in reply if key not in DETAILS}, ensure_ascii=False)


@dataclass(frozen=True)
class Joining:
    """How a task's `finish` makes one text of its jobs' texts."""

    tidy: Callable[[str], str] = str
    separator: str = "\n\n"
    skips_empty: bool = False
    is_live: bool = True  # the start of a job's text, tidied, is sure to be in the reply

    def join(self, ended: list[str], current: str) -> str:
        """`ended` holds texts that are already tidy."""
        texts = [*ended, self.tidy(current)] if self.is_live else ended
        return self.separator.join(filter(None, texts) if self.skips_empty else texts)


def joining_for(task: Task, item: Item) -> Joining | None:
    """None for a `finish` that is not ours: nothing is certain before it has run."""
    finish: Any = type(task).finish
    if finish is ChatTask.finish:
        return Joining()
    if finish is ProjectorTask.finish:
        return Joining(str.strip)
    if finish is AudioTask.finish:
        return Joining(str.strip, " " if task.model.only_transcribes else "\n\n", skips_empty=True)
    if finish is not OcrTask.finish:
        return None
    if item.options.json_schema:
        return Joining()
    if item.options.markdown and (to_markdown := task.model.reader.to_markdown):
        return Joining(lambda text: to_markdown(text)[0], is_live=False)
    # A page that fails half way is left out of a document, so pages are sent whole.
    return Joining(is_live=len(parts_of(item.messages, Picture)) == 1)

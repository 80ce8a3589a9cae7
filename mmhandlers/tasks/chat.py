"""vl-chat: the next turn of a conversation with images and video."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmhandlers.errors import InputError
from mmhandlers.media.parts import Message, Text, Video
from mmhandlers.payload.options import GenerationOptions
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.processing.jobs import Generate, Generation
from mmhandlers.tasks.base import Outcome, Task, listed_if_bare, sampling_from, with_system
from mmhandlers.tasks.progress import Joining

MAX_NEW_TOKENS = 128
CAPTION_PROMPT = "Describe this {}."


class ChatTask(Task):
    name = "vl-chat"
    default_model = "Qwen/Qwen2-VL-7B-Instruct"
    dialect = Dialect(preferred=("prompt",), bare_needs_text=True)

    def prepare(self, item: Item[GenerationOptions]) -> Iterable[Generate]:
        messages = item.messages
        if item.form != "messages" and item.text is None:
            media = messages[0].parts
            if not media:
                raise InputError("Send 'messages', or 'image' and 'prompt'.")
            subject = "video" if isinstance(media[0], Video) else "image"
            messages = (Message("user", (*media, Text(CAPTION_PROMPT.format(subject)))),)
        return [
            Generate(with_system(messages, item.options.system), sampling_from(item.options, MAX_NEW_TOKENS))
        ]

    def finish(self, item: Item[GenerationOptions], results: Sequence[Generation]) -> dict[str, Any]:
        text = results[0].text
        if item.form == "bare_question":
            return {"answer": text}
        return {"generated_text": text} if item.form == "bare" else {"output": [text]}

    def _joining(self, item: Item[GenerationOptions]) -> Joining:
        return Joining(most=1)

    def reply(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        return listed_if_bare(request, super().reply(request, outcomes))

"""ocr: the text of an image, or of each page of a document."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmhandlers.errors import InferenceError, InputError, MediaError
from mmhandlers.media.parts import Message, Messages, Picture, Text, Video, parts_of, replace_parts
from mmhandlers.models.jobs import Generate, Generation
from mmhandlers.payload.options import GenerationOptions
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.tasks.base import Outcome, Task, in_band, sampling_from

MAX_NEW_TOKENS = 8192


class OcrTask(Task):
    name = "ocr"
    default_model = "zai-org/GLM-OCR"
    prefers_float16 = True
    dialect = Dialect(preferred=("prompt",))

    def prepare(self, item: Item[GenerationOptions]) -> Iterable[Generate]:
        pictures = parts_of(item.messages, Picture)
        if videos := parts_of(item.messages, Video):
            raise InputError(f"Invalid {videos[0].field}: this task reads images and documents, not video.")
        if not pictures:
            raise InputError("No image was given: send 'image', as base64, a data URI or a URL.")
        messages = self._with_prompt(item.messages)
        sampling = sampling_from(item.options, MAX_NEW_TOKENS, temperature=0, repetition_penalty=1)
        return [Generate(_showing(messages, picture), sampling) for picture in pictures]

    def _with_prompt(self, messages: Messages) -> Messages:
        *earlier, last = messages
        if any(part.text for part in parts_of((last,), Text)):
            return messages
        return (*earlier, Message(last.role, (*last.parts, Text(self.model.page_prompt))))

    def finish(self, item: Item[GenerationOptions], results: Sequence[Generation]) -> dict[str, Any]:
        pictures = parts_of(item.messages, Picture)
        reply: dict[str, Any] = {"generated_text": "\n\n".join(result.text for result in results)}
        if len(pictures) > 1 or pictures[0].page:
            reply["pages"] = [
                {"page": picture.page or number, "text": result.text, "finish_reason": result.finish_reason}
                for number, (picture, result) in enumerate(zip(pictures, results, strict=True), start=1)
            ]
        return reply

    def reply(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        """Always a list, with bad input reported inside it."""
        if not request.is_batch and isinstance(outcomes[0], InferenceError):
            raise outcomes[0]
        return [
            {"error": f"Image decode failed. {outcome}"}
            if isinstance(outcome, MediaError)
            else in_band(outcome)
            for outcome in outcomes
        ]


def _showing(messages: Messages, picture: Picture) -> Messages:
    """The conversation with no other page in it."""
    return replace_parts(
        messages, lambda part: (part,) if part is picture or not isinstance(part, Picture) else ()
    )

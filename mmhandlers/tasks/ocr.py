"""ocr: an image or a document as Markdown, page by page, or its fields as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from mmhandlers.errors import (
    DeadlineError,
    InferenceError,
    InputError,
    LimitError,
    MediaError,
    MMHandlersError,
    StartupError,
)
from mmhandlers.media.parts import Message, Messages, Picture, Text, Video, parts_of, replace_parts
from mmhandlers.payload.options import FROM_JSON, GenerationOptions
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.processing.jobs import Generate, Generation
from mmhandlers.processing.reading import TOO_LARGE
from mmhandlers.settings import Settings
from mmhandlers.tasks.base import Outcome, Task, in_band, sampling_from, with_system
from mmhandlers.tasks.progress import Joining

MAX_NEW_TOKENS = 8192


class OcrOptions(GenerationOptions):
    mode: Literal["text", "table", "formula"] | None = None
    fields: Annotated[dict[str, Any], FROM_JSON, Field(min_length=1)] | None = Field(None, alias="schema")
    markdown: bool = True
    stop_loops: bool = True

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return self.fields or (self.response_format.required if self.response_format else None)


class OcrTask(Task):
    name = "ocr"
    default_model = "zai-org/GLM-OCR"
    options = OcrOptions
    prefers_float16 = True
    keeps_partial_results = True
    dialect = Dialect(preferred=("prompt",))

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__(model, settings)
        if model.reader.writes_doctags and find_spec("docling_core") is None:
            raise StartupError(f"{model.source} needs the package docling-core. Add it to requirements.txt.")

    def prepare(self, item: Item[OcrOptions]) -> Iterable[Generate]:
        options, pictures = item.options, parts_of(item.messages, Picture)
        if videos := parts_of(item.messages, Video):
            raise InputError("this task reads images and documents, not video.", field=videos[0].field)
        if not pictures:
            raise InputError("No image was given: send 'image', as base64, a data URI or a URL.")
        messages = with_system(self._with_prompt(item.messages, options), options.system)
        sampling = sampling_from(
            options, MAX_NEW_TOKENS, temperature=0, repetition_penalty=1, schema=options.fields
        )
        sampling = replace(sampling, stop_loops=options.stop_loops)
        if options.json_schema:  # one object for the whole document, so its pages are shown together
            return [Generate(messages, sampling)]
        return [Generate(_showing(messages, picture), sampling) for picture in pictures]

    def _with_prompt(self, messages: Messages, options: OcrOptions) -> Messages:
        *earlier, last = messages
        has_prompt = any(part.text for part in parts_of((last,), Text))
        if options.mode and (has_prompt or options.json_schema):
            raise InputError(
                "it chooses the prompt, as 'prompt' and 'schema' do. Send only one.", field="mode"
            )
        if has_prompt:
            return messages
        schema = options.json_schema
        prompt = self._outline(schema) if schema else getattr(self.model.reader, options.mode or "text")
        return (*earlier, Message(last.role, (*last.parts, Text(prompt)))) if prompt else messages

    def _outline(self, schema: dict[str, Any]) -> str:
        prompt = self.model.reader.extraction_prompt(schema, self.model.context)
        if not self.model.fits(prompt):
            raise LimitError(TOO_LARGE, field="schema")
        return prompt

    def finish(self, item: Item[OcrOptions], results: Sequence[Any]) -> dict[str, Any]:
        if item.options.json_schema:
            text, is_whole = results[0].text, results[0].finish_reason == "stop"
            return {"generated_text": text, **({"data": json.loads(text)} if is_whole else {})}
        pictures = parts_of(item.messages, Picture)
        numbers = [picture.page or number for number, picture in enumerate(pictures, start=1)]
        pages, late, warnings = [], [], []
        for number, result in zip(numbers, results, strict=True):
            if isinstance(result, DeadlineError):
                late.append(number)
                continue
            page, warning = self._page(number, result, item.options)
            pages.append(page)
            warnings += [warning] if warning else []
        reply: dict[str, Any] = {
            "generated_text": self._joining(item).join(page["text"] for page in pages if "error" not in page)
        }
        if len(pictures) > 1 or pictures[0].page:
            reply["pages"] = pages
        if late:
            reply["remaining_pages"] = _ranges(late)
            warnings.append(
                f"Time ran out. Send the document again with 'pages': \"{_ranges(late)}\" for the rest."
            )
        return reply | {"warnings": warnings}

    def _page(
        self, number: int, result: Generation | MMHandlersError, options: OcrOptions
    ) -> tuple[dict[str, Any], str | None]:
        if isinstance(result, MMHandlersError):
            return {
                "page": number,
                "text": "",
                "finish_reason": "error",
                **in_band(result),
            }, f"Page {number} could not be read."
        text, is_whole = result.text, True
        if options.markdown and (to_markdown := self.model.reader.to_markdown):
            text, is_whole = to_markdown(text)
        warning = f"Part of page {number} has no place in Markdown; 'markdown': false gives all of it."
        return {
            "page": number,
            "text": text,
            "finish_reason": result.finish_reason,
        }, None if is_whole else warning

    def _joining(self, item: Item[OcrOptions]) -> Joining:
        if item.options.json_schema:
            return Joining(most=1)
        if item.options.markdown and (to_markdown := self.model.reader.to_markdown):
            return Joining(lambda text: to_markdown(text)[0], is_live=False)
        # A page that fails half way is left out of a document, so pages are sent whole.
        return Joining(is_live=len(parts_of(item.messages, Picture)) == 1)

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


def _ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 7] is "1-3,7"."""
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

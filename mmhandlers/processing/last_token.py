"""Prompts for embedding and ranking with a vision-language model, which reads them at their last token."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.media.parts import Message, Messages, Picture, Text, Video, parts_of, replace_parts
from mmhandlers.processing.builder import Prompt
from mmhandlers.processing.chat import ChatWriter
from mmhandlers.processing.jobs import Embed, Job
from mmhandlers.processing.vision_language import VisionPrompts

if TYPE_CHECKING:
    from mmhandlers.models.family import Family

logger = logging.getLogger(__name__)

# ChatML. A reranker's own template may instead expect the roles "query" and "document".
JUDGING_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '' }}"
)
MEDIA_SHARE = 4  # text that is cut to fit leaves a quarter of the context to its media
# Qwen3-VL-Reranker's default template is plain chat: only these files tell it from a chat model.
RERANKER_FILES = ("additional_chat_templates/reranker.jinja", "1_LogitScore/config.json")


class EmbeddingPrompts(VisionPrompts):
    takes_instruction = True
    reranks = False

    def __init__(self, checkpoint: Checkpoint, family: "Family") -> None:
        super().__init__(checkpoint, family)
        if not self.reranks and (warning := pooling_warning(self.chat, family, self.source)):
            logger.warning(warning)

    def warm_up_jobs(self) -> list[Job]:
        return [Embed(self._warm_up_messages())]

    def encode(self, job: Job) -> Prompt:
        if not (isinstance(job, Embed) and job.truncate):
            return super().encode(job)
        messages = self._shorten(job.messages)
        prompt = super().encode(replace(job, messages=messages))
        if messages == job.messages:
            return prompt
        return replace(prompt, warnings=(*prompt.warnings, "The text was cut to fit the model's context."))

    def _shorten(self, messages: Messages) -> Messages:
        """Cut the user's longest text, not the finished prompt, whose closing tokens are what is pooled."""
        has_media = bool(parts_of(messages, Picture) or parts_of(messages, Video))
        limit = self.context - (self.context // MEDIA_SHARE if has_media else 0)
        words = replace_parts(messages, lambda part: (part,) if isinstance(part, Text) else ())
        longest = max(parts_of(messages, Text), key=lambda part: len(part.text), default=Text(""))
        text = longest.text

        def with_text(conversation: Messages) -> Messages:
            return replace_parts(conversation, lambda part: (Text(text),) if part is longest else (part,))

        def count() -> int:
            return len(self.tokenizer(self.chat.write(with_text(words)), verbose=False)["input_ids"])

        while text and (taken := count()) > limit:
            text = text[: len(text) * limit // taken]
        return with_text(messages)


class RerankerPrompts(EmbeddingPrompts):
    reranks = True
    adds_special_tokens = False  # the position after the generation prompt is the one that is read

    def __init__(self, checkpoint: Checkpoint, family: "Family") -> None:
        super().__init__(checkpoint, family)
        self.chat.use_template(JUDGING_TEMPLATE)


def pooling_warning(chat: ChatWriter, family: "Family", source: str) -> str | None:
    """Say so if prompts do not end with the token that the family's embedders were trained to pool."""
    if family.pooled_token is None:
        return None
    tokenizer, text = chat.processor.tokenizer, chat.write((Message("user", (Text("Hello"),)),))
    last = tokenizer.decode(tokenizer.encode(text, add_special_tokens=chat.adds_special_tokens(text))[-1:])
    if last == family.pooled_token:
        return None
    return (
        f"Vectors are read at the token {last!r}, but {family.name} embedders are trained on "
        f"{family.pooled_token!r}, which their tokenizer appends. If {source} was tuned from one, copy that "
        "model's tokenizer.json to it, and build any index again."
    )


def is_reranker(files: ModelFiles, recipe: str | None = None) -> bool:
    """Tell a reranker by the recipe, else by its name, card or files: its architecture is a chat model's."""
    if recipe:
        return recipe == "reranker"
    return (
        "rerank" in Path(files.source).name.lower()
        or files.pipeline_tag() == "text-ranking"
        or any(each.path(name) for each in (files, files.base()) for name in RERANKER_FILES)
        or "Judge whether the Document" in files.base().chat_template()
    )

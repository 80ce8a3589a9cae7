"""vl-embedding: one vector for a text, an image, or both."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmhandlers.errors import InputError
from mmhandlers.media.parts import Message, Messages, Part, Picture, Text, replace_parts
from mmhandlers.models.jobs import Embed, Embedding
from mmhandlers.payload.limits import check_item_count
from mmhandlers.payload.options import Options, Words
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.tasks.base import Outcome, Task, raised

# Users hold indexes built with exactly these two values.
INSTRUCTION = (
    "Represent this retail product for multimodal fashion, beauty, and home catalog retrieval. "
    "Preserve product identity, category, materials, visible design details, structure, color nuance, "
    "and style-relevant attributes."
)
IMAGE_SIDE = 768


class EmbeddingOptions(Options):
    normalize: bool = True
    truncate: bool = False
    source_sentence: Words | None = None
    sentences: tuple[Words, ...] | None = None


class EmbeddingTask(Task):
    name = "vl-embedding"
    model_kind = "embedding"
    default_model = "Qwen/Qwen3-VL-Embedding-8B"
    options = EmbeddingOptions
    dialect = Dialect(bare="text", preferred=("text", "image_base64"))

    def prepare(self, item: Item[EmbeddingOptions]) -> Iterable[Embed]:
        options = item.options
        if options.source_sentence is None and options.sentences is None:
            conversations = [item.messages]
        elif options.source_sentence is None or options.sentences is None or _has_content(item.messages):
            raise InputError(
                "Send 'source_sentence' and 'sentences' together, and no text or image beside them."
            )
        else:
            check_item_count(len(options.sentences), "sentences", self.settings)
            texts = (options.source_sentence, *options.sentences)
            conversations = [(Message("user", (Text(text),)),) for text in texts]
        return [Embed(self._recipe(messages), options.truncate) for messages in conversations]

    def _recipe(self, messages: Messages) -> Messages:
        if not _has_content(messages):
            raise InputError("Either 'text' or 'image_base64' must be provided")
        if self.model.takes_instruction and messages[0].role != "system":
            messages = (Message("system", (Text(INSTRUCTION),)), *messages)
        return replace_parts(messages, _shrunk)

    def finish(self, item: Item[EmbeddingOptions], results: Sequence[Embedding]) -> dict[str, Any]:
        if item.options.sentences is not None:
            source, *others = (_unit(result.vector) for result in results)
            return {"similarities": [float(source @ other) for other in others]}
        vector = _unit(results[0].vector) if item.options.normalize else results[0].vector
        return {"embedding": vector.tolist(), "dimension": len(vector)}

    def reply(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        """InferenceClient takes bare arrays, and fails on an object."""
        if request.all_strings and not request.wants_details:
            vectors = [raised(outcome)["embedding"] for outcome in _numbered(outcomes, request.is_batch)]
            return vectors if request.is_batch else vectors[0]
        reply = super().reply(request, outcomes)
        return reply if request.is_batch or request.wants_details else reply.get("similarities", reply)


def _has_content(messages: Messages) -> bool:
    return any(part != Text("") for message in messages if message.role != "system" for part in message.parts)


def _shrunk(part: Part) -> tuple[Part, ...]:
    if isinstance(part, Picture):
        return (replace(part, sizing=replace(part.sizing, max_side=IMAGE_SIDE)),)
    return (part,)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def _numbered(outcomes: Sequence[Outcome], is_batch: bool) -> Iterable[Outcome]:
    """A list of bare vectors has no place for an error, so the one that is raised says which item it was."""
    for index, outcome in enumerate(outcomes):
        is_fine = isinstance(outcome, dict) or not is_batch
        yield outcome if is_fine else type(outcome)(f"inputs[{index}]: {outcome}")

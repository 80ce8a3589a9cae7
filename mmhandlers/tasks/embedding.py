"""vl-embedding: one vector for text, images and video; or a ranking of documents against a query."""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.errors import InputError
from mmhandlers.media.parts import Message, Messages, Text, parts_of
from mmhandlers.payload.limits import check_item_count
from mmhandlers.payload.options import Count, Options, Words
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.processing.jobs import Embed, Embedding
from mmhandlers.settings import Settings
from mmhandlers.tasks.base import Outcome, Task, raised, with_system
from mmhandlers.tasks.embedding_recipes import RECIPES, judging


class EmbeddingOptions(Options):
    instruction: Words | None = None
    dimensions: Count | None = None
    max_image_side: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    normalize: bool = True
    truncate: bool = False
    top_n: Count | None = None
    source_sentence: Words | None = None
    sentences: tuple[Words, ...] | None = None


class EmbeddingTask(Task):
    name = "vl-embedding"
    model_kind = "embedding"
    default_model = "Qwen/Qwen3-VL-Embedding-8B"
    options = EmbeddingOptions
    dialect = Dialect(bare="text", preferred=("text", "image_base64"), ranks=True)

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__(model, settings)
        self.recipe = RECIPES["reranker" if model.reranks else settings.embedding_recipe or "existing"]
        self._processor_fingerprint = ModelFiles(model.source).processor_digest()[:16]

    def prepare(self, item: Item[EmbeddingOptions]) -> Iterable[Embed]:
        options = item.options
        if item.form == "ranking":
            conversations = self._ranking(item.messages, options)
        elif self.model.reranks:
            raise InputError("This model is a reranker, and gives no vectors. Send 'query' and 'documents'.")
        else:
            conversations = [
                self._instructed(messages, options.instruction) for messages in self._to_embed(item)
            ]
        return [
            Embed(self.recipe.size(messages, self._max_side(options)), options.truncate)
            for messages in conversations
        ]

    def _to_embed(self, item: Item[EmbeddingOptions]) -> list[Messages]:
        source, sentences = item.options.source_sentence, item.options.sentences
        if source is None and sentences is None:
            return [item.messages]
        if source is None or sentences is None or _has_content(item.messages):
            raise InputError(
                "Send 'source_sentence' and 'sentences' together, and no text or image beside them."
            )
        check_item_count(len(sentences), "sentences", self.settings)
        return [(Message("user", (Text(text),)),) for text in (source, *sentences)]

    def _ranking(self, messages: Messages, options: EmbeddingOptions) -> list[Messages]:
        query, *documents = (Message("user", message.parts) for message in messages)
        if self.model.reranks:
            return [
                judging(self._instruction(options.instruction), query, document) for document in documents
            ]
        # The request's instruction is for its query; documents are embedded as the index was.
        return [
            self._instructed((query,), options.instruction),
            *(self._instructed((each,), None) for each in documents),
        ]

    def _instructed(self, messages: Messages, asked: str | None) -> Messages:
        if not _has_content(messages):
            raise InputError("Either 'text' or 'image_base64' must be provided")
        if not asked and (messages[0].role == "system" or not self.model.takes_instruction):
            return messages
        return with_system(messages, self._instruction(asked))

    def _instruction(self, asked: str | None) -> str:
        return self.recipe.tidy(asked or self.settings.instruction or self.recipe.instruction)

    def _max_side(self, options: EmbeddingOptions) -> int | None:
        return options.max_image_side or self.settings.max_image_side or self.recipe.image.max_side

    def finish(self, item: Item[EmbeddingOptions], results: Sequence[Embedding]) -> dict[str, Any]:
        options = item.options
        if item.form == "ranking":
            ranked = sorted(enumerate(self._scores(results, options)), key=lambda pair: -pair[1])
            return {
                "results": [
                    {"index": index, "relevance_score": score} for index, score in ranked[: options.top_n]
                ]
            }
        if options.sentences is not None:
            return {"similarities": self._scores(results, options)}
        vector = _cut(results[0].vector, options.dimensions)
        vector = _unit(vector) if options.normalize else vector
        as_base64 = options.encoding_format == "base64"
        reply = {
            "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if as_base64
            else vector.tolist(),
            "dimension": len(vector),
        }
        if options.details:
            reply["fingerprint"] = self._fingerprint(item, len(vector))
            reply["processor_fingerprint"] = self._processor_fingerprint
        return reply

    def _scores(self, results: Sequence[Embedding], options: EmbeddingOptions) -> list[float]:
        if self.model.reranks:
            return [
                (1 + math.tanh(result.vector[0] / 2)) / 2 for result in results
            ]  # a sigmoid that cannot overflow
        query, *others = (_unit(_cut(result.vector, options.dimensions)) for result in results)
        return [float(query @ other) for other in others]

    def _fingerprint(self, item: Item[EmbeddingOptions], dimension: int) -> str:
        """Digest what decides a vector. Indexes store it, so the same facts must give it in every release."""
        options = item.options
        opening = self._instructed(item.messages, options.instruction)[:1]
        facts = {
            "weights": self._weights_digest,
            "dtype": str(self.model.dtype),
            "quantize": self.settings.quantize,
            "recipe": self.recipe.name,
            "instruction": "".join(
                part.text for part in parts_of(opening, Text) if opening[0].role == "system"
            ),
            "max_image_side": self._max_side(options),
            "max_pixels": options.max_pixels,
            "pdf_dpi": self.settings.pdf_dpi,
            "jpeg_draft": self.settings.jpeg_draft,
            "dimension": dimension,
            "normalize": options.normalize,
        }
        if self.settings.embed_as_viewed:
            facts["as_viewed"] = True
        if self.settings.int8_arithmetic:
            facts["int8_arithmetic"] = True
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def _weights_digest(self) -> str:
        return ModelFiles(self.model.source).weights_digest()

    def reply(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        """Answer bare strings with bare arrays: InferenceClient fails on an object."""
        has_vectors = all(isinstance(each, Exception) or "embedding" in each for each in outcomes)
        if request.all_strings and has_vectors and not request.wants_details:
            vectors = [raised(outcome)["embedding"] for outcome in _numbered(outcomes, request.is_batch)]
            return vectors if request.is_batch else vectors[0]
        reply = super().reply(request, outcomes)
        return reply if request.is_batch or request.wants_details else reply.get("similarities", reply)


def _has_content(messages: Messages) -> bool:
    return any(part != Text("") for message in messages if message.role != "system" for part in message.parts)


def _cut(vector: np.ndarray, dimensions: int | None) -> np.ndarray:
    if dimensions and dimensions > len(vector):
        raise InputError(
            f"this model's vectors have {len(vector)}; ask for that many or fewer.", field="dimensions"
        )
    return vector[:dimensions]


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def _numbered(outcomes: Sequence[Outcome], is_batch: bool) -> Iterable[Outcome]:
    """Yield the outcomes, and raise the first error with its index: bare vectors have no place for one."""
    for index, outcome in enumerate(outcomes):
        if is_batch and not isinstance(outcome, dict):
            raise type(outcome)(f"inputs[{index}]: {outcome}")
        yield outcome

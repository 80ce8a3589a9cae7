"""Embed with a vision-language model: the final hidden state of the prompt's last token."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.checkpoint.strictness import loading
from mmhandlers.media.parts import Messages, Picture, Text, Video, parts_of, replace_parts
from mmhandlers.processing.builder import Inputs, Prompt
from mmhandlers.processing.jobs import Embed, Job
from mmhandlers.processing.vision_language import VisionLanguageModel

# ChatML. A reranker's own template may instead expect the roles "query" and "document".
JUDGING_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '' }}"
)
MEDIA_SHARE = 4  # text that is cut to fit leaves a quarter of the context to its media


class LastTokenEmbedder(VisionLanguageModel):
    pad_side = "right"
    takes_instruction = True
    reranks = False

    def _load_network(self, checkpoint: Checkpoint) -> Any:
        if _adapter_expects_output_layer(checkpoint.files):
            return checkpoint.network(
                transformers.AutoModelForImageTextToText, unused={"lm_head.weight"}
            ).base_model
        return checkpoint.network(transformers.AutoModel)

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

    def embed(self, inputs: Inputs) -> torch.Tensor:
        hidden = self.network(**self.place(inputs), use_cache=False).last_hidden_state
        # The pooled token is also the pad token, so only the mask can find it.
        last = inputs["attention_mask"].sum(dim=1) - 1
        return self.pool(hidden[torch.arange(len(hidden)), last.to(hidden.device)])


class Reranker(LastTokenEmbedder):
    """Qwen3-VL-Reranker. Its "vector" is one number: the logit of yes, less the logit of no."""

    reranks = True
    adds_special_tokens = False  # the position after the generation prompt is the one that is read

    def _load_network(self, checkpoint: Checkpoint) -> Any:
        network = checkpoint.network(transformers.AutoModelForImageTextToText)
        self.processor.chat_template = JUDGING_TEMPLATE
        yes, no = self.processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
        weights = network.get_output_embeddings().weight.detach()
        self._direction = (weights[yes].float() - weights[no].float())[:, None]
        return network.base_model

    def pool(self, last_hidden: torch.Tensor) -> torch.Tensor:
        return last_hidden.float() @ self._direction.to(last_hidden.device)


def is_reranker(files: ModelFiles, recipe: str | None = None) -> bool:
    """Its architecture is the chat model's: with no recipe set, only its name, card or template can tell."""
    if recipe:
        return recipe == "reranker"
    return (
        "rerank" in Path(files.source).name.lower()
        or files.pipeline_tag() == "text-ranking"
        or "Judge whether the Document" in files.base().chat_template()
    )


def _adapter_expects_output_layer(files: ModelFiles) -> bool:
    """An adapter names its layers from the class that it was trained on."""
    path = files.base() != files and files.path("adapter_model.safetensors")
    if not path:
        return False
    with loading(str(path)), safe_open(path, "numpy") as weights:
        return any(name.startswith("base_model.model.model.") for name in weights.keys())  # noqa: SIM118

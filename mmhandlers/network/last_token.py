"""Embed and rank with a vision-language model, by the final hidden state of a prompt's last token."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
import transformers
from safetensors import safe_open

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.checkpoint.strictness import loading
from mmhandlers.network.model import Model
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.last_token import EmbeddingPrompts, RerankerPrompts, is_reranker

if TYPE_CHECKING:
    from mmhandlers.models.family import Family

OUTPUT_LAYER = ("lm_head.weight",)  # an embedder never runs it, and may be stored without


class Embedder(Model):
    pad_side = "right"

    def embed(self, inputs: Inputs) -> torch.Tensor:
        hidden = self.network(**self.place(inputs), use_cache=False).last_hidden_state
        # The pooled token is also the pad token, so only the mask can find it.
        last = inputs["attention_mask"].sum(dim=1) - 1
        return self.pool(hidden[torch.arange(len(hidden)), last.to(hidden.device)])


class Reranker(Embedder):
    """Scores a pair with a "vector" of one number: the logit of yes, less the logit of no."""

    def __init__(self, checkpoint: Checkpoint, family: "Family") -> None:
        builder = RerankerPrompts(checkpoint, family)
        network = checkpoint.network(family.auto_class)
        super().__init__(builder, network.base_model, family)
        yes, no = builder.tokenizer.convert_tokens_to_ids(["yes", "no"])
        weights = network.get_output_embeddings().weight.detach()
        self._direction = (weights[yes].float() - weights[no].float())[:, None]

    def pool(self, last_hidden: torch.Tensor) -> torch.Tensor:
        return last_hidden.float() @ self._direction.to(last_hidden.device)


def load_embedder(checkpoint: Checkpoint, family: "Family") -> Embedder:
    if is_reranker(checkpoint.files, checkpoint.settings.embedding_recipe):
        return Reranker(checkpoint, family)
    builder = EmbeddingPrompts(checkpoint, family)
    if expects_output_layer(_adapter_tensors(checkpoint.files)):
        return Embedder(builder, checkpoint.network(family.auto_class, OUTPUT_LAYER).base_model, family)
    return Embedder(builder, checkpoint.network(transformers.AutoModel), family)


def expects_output_layer(adapter_tensors: Iterable[str]) -> bool:
    """Tell which class an adapter was trained on, as it names its layers from there."""
    return any(name.startswith("base_model.model.model.") or ".lm_head." in name for name in adapter_tensors)


def _adapter_tensors(files: ModelFiles) -> list[str]:
    path = files.base() != files and files.path("adapter_model.safetensors")
    if not path:
        return []
    with loading(str(path)), safe_open(path, "numpy") as weights:
        return weights.keys()

"""The kinds of model that a task can ask for."""

from collections.abc import Callable
from typing import Literal

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.models.dual_encoder import DualEncoder, is_dual_encoder
from mmhandlers.models.laguna.model import LagunaVision
from mmhandlers.processing.audio import load_audio_model
from mmhandlers.processing.builder import Model
from mmhandlers.processing.last_token import LastTokenEmbedder, Reranker, is_reranker
from mmhandlers.processing.vision_language import VisionLanguageModel

ModelKind = Literal["vision", "embedding", "audio", "projector"]


def _load_embedder(checkpoint: Checkpoint) -> Model:
    if is_dual_encoder(checkpoint.config().model_type):
        return DualEncoder(checkpoint)
    reranks = is_reranker(checkpoint.files, checkpoint.settings.embedding_recipe)
    return Reranker(checkpoint) if reranks else LastTokenEmbedder(checkpoint)


LOADERS: dict[ModelKind, Callable[[Checkpoint], Model]] = {
    "vision": VisionLanguageModel,
    "embedding": _load_embedder,
    "audio": load_audio_model,
    "projector": LagunaVision,
}

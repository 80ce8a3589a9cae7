"""Arithmetic on an embedder's output: one vector [width], or a vector for each token [tokens, width]."""

from collections.abc import Sequence

import numpy as np

from mmhandlers.errors import InputError
from mmhandlers.processing.labels import LabelScale


def cut(vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
    width = vectors.shape[-1]
    if dimensions and dimensions > width:
        raise InputError(
            f"this model's vectors have {width}; ask for that many or fewer.", field="dimensions"
        )
    return vectors[..., :dimensions]


def unit(vectors: np.ndarray) -> np.ndarray:
    if vectors.ndim == 1:
        return vectors / max(float(np.linalg.norm(vectors)), 1e-12)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def similarity(query: np.ndarray, document: np.ndarray, dimensions: int | None) -> float:
    """Sum the best cosine of each of the query's vectors. For two single vectors that is their cosine."""
    query, document = (np.atleast_2d(unit(cut(each, dimensions))) for each in (query, document))
    return float((query @ document.T).max(axis=1).sum())


def sigmoid(logits: Sequence[float] | np.ndarray) -> list[float]:
    return np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64))).tolist()  # a form that cannot overflow


def label_scores(similarities: Sequence[float], scale: LabelScale) -> list[float]:
    logits = np.asarray(similarities, np.float64) * scale.factor + scale.bias
    return sigmoid(logits) if scale.is_independent else np.exp(logits - np.logaddexp.reduce(logits)).tolist()

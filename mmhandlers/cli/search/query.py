"""Embed a query, and refuse a model that did not make the index."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmhandlers.cli.batch.records import FINGERPRINTS, Record, vector_of
from mmhandlers.cli.search.ranking import Index
from mmhandlers.errors import InferenceError, InputError


def embed_query(handler: Callable[[Any], Any], item: dict[str, Any], index: Index) -> np.ndarray:
    reply, vector = _embed(handler, item)
    if vector is not None and vector.shape[-1] > index.width:  # the index was made with `dimensions`
        item = item | {"dimensions": index.width}
        reply, vector = _embed(handler, item)
    if vector is None or (vector.ndim, vector.shape[-1]) != (index.axes, index.width):
        raise _mismatch(index, "it gives no vectors of that shape", "task and model")
    # A query may have its own instruction and image size, which only `fingerprint` counts.
    names = (
        ["model_fingerprint"] if "model_fingerprint" in index.first.keys() & reply.keys() else FINGERPRINTS
    )
    for name in names:
        if name in index.first and reply.get(name, index.first[name]) != index.first[name]:
            cause = f"its {name} is {reply[name]}, and that of the index is {index.first[name]}"
            raise _mismatch(index, cause, FINGERPRINTS[name])
    return vector


def _embed(handler: Callable[[Any], Any], item: dict[str, Any]) -> tuple[Record, np.ndarray | None]:
    replies = handler({"inputs": [item | {"details": True}]})
    if not (isinstance(replies, list) and len(replies) == 1 and isinstance(replies[0], dict)):
        raise InferenceError("The endpoint did not give one object. Check that it runs mmhandlers.")
    if "error" in replies[0]:
        raise InputError(f"The query could not be embedded. {replies[0]['error']}")
    return replies[0], vector_of(replies[0])


def _mismatch(index: Index, cause: str, covered: str) -> InputError:
    return InputError(
        f"This model does not match {index.store.path}: {cause}. Use the same {covered} as for it."
    )

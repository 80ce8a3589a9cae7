"""Write the embeddings of a results file as one .npy matrix, a row at a time."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmhandlers.cli.writing import replacing
from mmhandlers.errors import InputError


def write_npy(results: Path, count: int, target: Path) -> None:
    """Write the vector of line i as row i. A line without one is all NaN, which cannot pass for a vector."""
    width = next((len(vector) for vector in _vectors(results) if vector is not None), None)
    if width is None:
        raise InputError(f"{results} holds no embedding, so there is nothing for --npy. Leave it out.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
        )
        for vector in _vectors(results):
            file.write((np.full(width, np.nan, "<f4") if vector is None else vector).tobytes())


def _vectors(results: Path) -> Iterator[np.ndarray | None]:
    with results.open("rb") as file:
        for line in file:
            vector = json.loads(line).get("embedding")
            if isinstance(vector, str):
                yield np.frombuffer(base64.b64decode(vector), "<f4")
            else:
                yield None if vector is None else np.array(vector, "<f4")

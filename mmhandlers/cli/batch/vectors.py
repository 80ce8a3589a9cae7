"""Write the embeddings of a results file as one .npy matrix, a row at a time."""

from pathlib import Path

import numpy as np

from mmhandlers.cli.batch.records import vector_of
from mmhandlers.cli.batch.stores import Store
from mmhandlers.cli.writing import replacing
from mmhandlers.errors import InputError


def write_npy(results: Store, target: Path) -> None:
    """Write the vector of record i as row i. One without a vector is all NaN, which cannot pass for one."""
    first = next((vector for vector in map(vector_of, results.records()) if vector is not None), None)
    if first is None:
        raise InputError(f"{results.path} holds no embedding, so there is nothing for --npy. Leave it out.")
    if first.ndim > 1:
        raise InputError(f"{results.path} holds a vector for each token, which --npy cannot. Leave it out.")
    shape = (sum(1 for _ in results.heads()), len(first))
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for vector in map(vector_of, results.records()):
            file.write((np.full_like(first, np.nan) if vector is None else vector).tobytes())

"""Score every vector of an index against a query, a block at a time, and keep the best."""

import heapq
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from mmhandlers.cli.batch.records import Record, kept_of, vector_of
from mmhandlers.cli.batch.stores import open_store
from mmhandlers.cli.batch.stores.json_lines import JsonLines
from mmhandlers.errors import InputError

SHOWN = ("id", "file", "page")
TINY = 1e-12


class Index:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(
                f"There is no index {path}. Make one with: mmhandlers batch INPUT --out {path.name}"
            )
        self.store: Any = open_store(path)
        found = ((record, vector_of(record)) for record in self.store.records())
        if (
            first := next(((record, vector) for record, vector in found if vector is not None), None)
        ) is None:
            raise InputError(f"{path} holds no embedding. Make an index with the task vl-embedding.")
        self.first: Record = first[0]
        self.axes, self.width = first[1].ndim, first[1].shape[-1]

    def best(self, query: np.ndarray, count: int) -> list[Record]:
        """List the best rows with their scores. Of two that are as good, the earlier comes first."""
        query = np.atleast_2d(query)
        query = query / np.linalg.norm(query, axis=1, keepdims=True).clip(TINY)
        find = self._in_lines if isinstance(self.store, JsonLines) else self._in_parquet
        return [
            {"score": score} | {name: record[name] for name in SHOWN if name in record} | kept_of(record)
            for score, record in find(query, count)
        ]

    def _in_lines(self, query: np.ndarray, count: int) -> list[tuple[float, Record]]:
        def scored() -> Iterator[tuple[float, Record]]:
            for record in self.store.records():
                if (vector := vector_of(record)) is not None:
                    if vector.shape[-1] != self.width:
                        raise InputError(f"{self.store.path} holds vectors of two lengths. Make it again.")
                    yield float(_cosines(np.atleast_2d(vector), query).max(axis=0).sum()), record

        return heapq.nlargest(count, scored(), key=lambda pair: pair[0])

    def _in_parquet(self, query: np.ndarray, count: int) -> list[tuple[float, Record]]:
        from mmhandlers.cli.batch.stores.parquet import records_in

        with self.store.opened() as file:
            candidates = (
                each for group in range(file.num_row_groups) for each in _best_in(file, group, query, count)
            )
            best = heapq.nlargest(count, candidates, key=lambda each: each[0])
            names, records = [name for name in file.schema_arrow.names if name != "embedding"], {}
            for group, places in groupby(sorted(each[1:] for each in best), lambda place: place[0]):
                table = file.read_row_group(group, names)
                for place in places:
                    (records[place],) = records_in(table.slice(place[1], 1), file.schema_arrow)
        return [(score, records[group, row]) for score, group, row in best]


def _best_in(file: Any, group: int, query: np.ndarray, count: int) -> list[tuple[float, int, int]]:
    """Give the score, group and row of the best of one row group."""
    from mmhandlers.cli.batch.stores.parquet import matrix_in

    chunks = file.read_row_group(group, ["embedding"], use_threads=False)["embedding"]
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    rows = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    if not len(rows):
        return []
    cosines = _cosines(matrix_in(column), query)
    if len(cosines) > len(rows):  # a vector for each token: take each query token's best in the row
        lengths = column.value_lengths().drop_null().to_numpy()
        cosines = np.maximum.reduceat(cosines, np.cumsum(lengths) - lengths)
    scores = cosines.sum(axis=1)
    return [(float(scores[at]), group, int(rows[at])) for at in np.argsort(-scores, kind="stable")[:count]]


def _cosines(vectors: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Compute [vectors, query vectors]. An index need not have been normalised."""
    return vectors @ query.T / np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(TINY)[:, None]

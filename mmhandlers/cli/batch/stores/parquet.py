"""Results as Parquet: a column for each key, with vectors as fixed-size lists of float32."""

import json
import pickle
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mmhandlers.cli.batch.records import FINGERPRINTS, KEPT, PAGES, Record, json_bytes, vector_of
from mmhandlers.cli.batch.stores.json_lines import Entry, Fetch, record_in
from mmhandlers.cli.writing import naming_file, replacing
from mmhandlers.errors import InputError

ABOUT = b"mmhandlers"  # in the file's metadata: which columns are kept ones, and which hold JSON
FIRST = ("id", "file", "page", "embedding", "error")
HEAD = ("id", "digest", "content_hash", "error", PAGES, KEPT, *FINGERPRINTS)
GROUP_ROWS, GROUP_BYTES = 2_048, 8 << 20
JSON = "json"
TYPES = {
    "text": pa.string(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "texts": pa.list_(pa.string()),
    "labels": pa.list_(pa.struct([("label", pa.string()), ("score", pa.float64())])),
    JSON: pa.string(),
}
Kind = str | tuple[int, int]  # a key of TYPES, or a vector's number of axes and width


class Parquet:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self.path, pre_buffer=False) as file:
                if ABOUT not in (file.schema_arrow.metadata or {}):
                    raise InputError(f"{self.path} is not a result of batch. Name another file.")
                yield file
        except pa.ArrowException:
            raise InputError(f"{self.path} is a damaged Parquet file. Restore it, or name another.") from None

    def heads(self) -> Iterator[tuple[int, Record]]:
        return enumerate(self._read(HEAD))

    def records(self) -> Iterator[Record]:
        return self._read(None)

    def _read(self, keys: Sequence[str] | None) -> Iterator[Record]:
        if not (self.path.exists() and self.path.stat().st_size):
            return
        with self.opened() as file:
            names = file.schema_arrow.names
            wanted = [*keys, *json.loads(file.schema_arrow.metadata[ABOUT])["kept"]] if keys else names
            for group in range(file.num_row_groups):
                table = file.read_row_group(
                    group, [each for each in names if each in wanted], use_threads=False
                )
                yield from records_in(table, file.schema_arrow)

    @contextmanager
    def fetching(self) -> Iterator[Fetch]:
        """Copy the records to a nameless file of our own, since Parquet cannot give one row cheaply."""

        def fetch(position: int, count: int) -> list[Entry]:
            spool.seek(offsets[position])
            return [pickle.load(spool) for _ in range(count)]

        offsets = array("q")
        with naming_file(self.path), tempfile.TemporaryFile(dir=self.path.parent) as spool:
            for record in self.records():
                offsets.append(spool.tell())
                pickle.dump(record, spool)
            yield fetch

    def replace(self, entries: Callable[[], Iterable[Entry]]) -> None:
        kinds, kept = _survey(map(record_in, entries()))
        about = {"kept": kept, JSON: [name for name, kind in kinds.items() if kind == JSON]}
        schema = pa.schema([(name, _type(kind)) for name, kind in kinds.items()], {ABOUT: json.dumps(about)})
        plain = [name for name, kind in kinds.items() if not isinstance(kind, tuple)]
        # Vectors hardly compress, and a search reads them faster as they are.
        options = {
            "compression": dict.fromkeys(plain, "zstd"),
            "use_dictionary": plain,
            "write_statistics": plain,
        }
        with replacing(self.path) as file, pq.ParquetWriter(file, schema, **options) as writer:
            for group in _groups(entries()):
                columns = [_column(name, kind, group) for name, kind in kinds.items()]
                writer.write_table(pa.table(columns, schema=schema))


def records_in(table: Any, schema: Any) -> Iterator[Record]:
    """Read some rows and columns of a file with this schema. A null is a key that the record lacks."""
    as_json = json.loads(schema.metadata[ABOUT])[JSON]
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == "embedding" and holds_vectors(column.type):
            columns.append(vectors_in(column))
        else:
            values = column.to_pylist()
            columns.append([each and json.loads(each) for each in values] if name in as_json else values)
    names = table.column_names
    for values in zip(*columns, strict=True):
        yield {name: value for name, value in zip(names, values, strict=True) if value is not None}


def holds_vectors(kind: Any) -> bool:
    return pa.types.is_fixed_size_list(kind.value_type if pa.types.is_list(kind) else kind)


def matrix_in(column: Any) -> np.ndarray:
    """View all the vectors of an array as [vectors, width]. A null has none."""
    vectors = column.flatten() if pa.types.is_list(column.type) else column
    return vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)


def vectors_in(chunks: Any) -> list[np.ndarray | None]:
    found: list[np.ndarray | None] = []
    for column in chunks.chunks:
        matrix: Any = matrix_in(column)
        if pa.types.is_list(column.type):
            matrix = np.split(matrix, np.cumsum(column.value_lengths().drop_null().to_numpy())[:-1])
        each = iter(matrix)
        found += [next(each) if is_there else None for is_there in column.is_valid().to_pylist()]
    return found


def _survey(records: Iterable[Record]) -> tuple[dict[str, Kind], list[str]]:
    """Choose each column's kind, in an order that depends on the keys alone, and name the kept columns."""
    seen: dict[str, set[Kind]] = defaultdict(set, {"id": set(), "digest": set(), "error": set()})
    kept: dict[str, None] = {}
    for record in records:
        kept |= dict.fromkeys(record.get(KEPT, ()))
        for name, value in record.items():
            if name == "embedding" and (vector := vector_of(record)) is not None:
                seen[name].add((vector.ndim, vector.shape[-1]))
            elif value is not None:
                seen[name].add(_kind(value))
    names = dict.fromkeys([*(name for name in FIRST if name in seen), *kept, *sorted(seen)])
    return {name: _common(seen[name]) for name in names}, [*kept]


def _kind(value: Any) -> Kind:
    if isinstance(value, str):
        return "text" if value.isascii() or value.encode(errors="ignore").decode() == value else JSON
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**53):
        return type(value).__name__
    if not isinstance(value, list):
        return JSON
    if all(_kind(each) == "text" for each in value):
        return "texts"
    shapes = (isinstance(each, dict) and {key: _kind(each[key]) for key in each} for each in value)
    return "labels" if all(shape == {"label": "text", "score": "float"} for shape in shapes) else JSON


def _common(kinds: set[Kind]) -> Kind:
    if kinds == {"int", "float"}:
        return "float"
    return JSON if len(kinds) > 1 else next(iter(kinds), "text")


def _type(kind: Kind) -> Any:
    if isinstance(kind, str):
        return TYPES[kind]
    vector = pa.list_(pa.float32(), kind[1])
    return vector if kind[0] == 1 else pa.list_(vector)


def _groups(entries: Iterable[Entry]) -> Iterator[list[Record]]:
    group, size = [], 0
    for record in map(record_in, entries):
        vector = vector_of(record)
        group.append(record if vector is None else record | {"embedding": vector})
        size += sum(len(each) for each in group[-1].values() if isinstance(each, str))
        size += 0 if vector is None else vector.nbytes
        if len(group) >= GROUP_ROWS or size >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _column(name: str, kind: Kind, records: list[Record]) -> Any:
    values = [record.get(name) for record in records]
    if kind == JSON:
        plain = (each.tolist() if isinstance(each, np.ndarray) else each for each in values)
        values = [None if each is None else json_bytes(each).decode() for each in plain]
    if isinstance(kind, str):
        return pa.array(values, TYPES[kind])
    axes, width = kind
    filler = np.zeros((2 - axes, width), np.float32)  # a null of a fixed size still takes its room
    blocks = [filler if each is None else np.atleast_2d(each) for each in values]
    numbers, nulls = pa.array(np.concatenate(blocks).ravel()), pa.array([each is None for each in values])
    if axes == 1:
        return pa.FixedSizeListArray.from_arrays(numbers, width, mask=nulls)
    offsets = pa.array(np.cumsum([0, *map(len, blocks)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(numbers, width), mask=nulls)

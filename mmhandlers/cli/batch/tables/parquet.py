"""Read a Parquet table, with each cell as the text that a CSV file would hold."""

import base64
import math
from datetime import datetime, time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mmhandlers.cli.batch.columns import Columns, field_name
from mmhandlers.cli.batch.tables import grid
from mmhandlers.cli.batch.tables.grid import JSON_CELLS, Header, Records
from mmhandlers.errors import InputError

ROWS_AT_ONCE = 256  # a cell may hold an image
BUFFER_BYTES = 1 << 20


def read_parquet(path: Path, columns: Columns, header: Header) -> Records:
    try:
        with pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            headings = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            if not columns.is_header([*map(field_name, headings)]):
                raise InputError(f"in its schema: {grid.missing_columns(headings, columns)}")
            grid.column_names(headings, "in its schema", columns, header)
            read = [each for each in headings if not columns.named or columns.reads(field_name(each))]
            names, number = [*map(field_name, read)], 0
            for batch in file.iter_batches(ROWS_AT_ONCE, columns=read, use_threads=False):
                for cells in zip(*(_cells(batch[each], field_name(each)) for each in read), strict=True):
                    number += 1
                    if record := grid.record_of(names, cells, f"row {number}", columns):
                        yield f"row {number}", record
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"as Parquet, is damaged or cannot be read ({type(error).__name__}). Export it again."
        ) from None


def _cells(column: Any, name: str) -> list[Any]:
    if pa.types.is_float32(column.type):  # or 12.3 would become 12.3000001907349
        column = column.cast(pa.string()).cast(pa.float64())
    return [_plain(value, name not in JSON_CELLS) for value in column.to_pylist()]


def _plain(value: Any, as_text: bool) -> Any:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # how the datasets library stores media
        value = value["bytes"] or value["path"]
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dict):
        return {key: _plain(each, as_text) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_plain(each, as_text) for each in value]
    if isinstance(value, int | float):
        if math.isnan(value):
            return None
        if isinstance(value, bool):
            return str(value).upper() if as_text else value
        return (str(value) if isinstance(value, int) else grid.number_text(value)) if as_text else value
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)

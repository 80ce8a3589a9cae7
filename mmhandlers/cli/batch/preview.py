"""Show how a table is read, so that a misnamed column is seen before hours of work."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from mmhandlers.cli.batch.columns import COLUMN_OPTIONS, CONTENT_FIELDS
from mmhandlers.cli.batch.source import LATER_OPTIONS, Source
from mmhandlers.cli.batch.tables import Table
from mmhandlers.payload.request import TOKEN_LIMIT_KEYS

SAMPLED_ROWS, SHOWN_CHARACTERS, SHOWN_COLUMNS = 20, 100, 20
ID_NAME = re.compile(r"(.*_)?(id|sku|ean|gtin|upc|isbn|key|code|number|no\.?)")
FLAGS_BY_CELL = {
    "--image": re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf]|pdf)(\?|$)|^data:image", re.I),
    "--audio": re.compile(r"\.(wav|mp3|flac|ogg|opus|m4a|aac|amr)(\?|$)|^data:audio", re.I),
    "--video": re.compile(r"\.(mp4|mov|mkv|webm|avi)(\?|$)|^data:video", re.I),
}


def preview(source: Source, table: Table, task: Any) -> Iterator[str]:
    """Yield lines to print. `task` is the local model's, or None for an endpoint, whose task is unknown."""
    if (first := next((row for row in source.rows() if not row.is_blank), None)) is None:
        return
    yield from sorted(table.header.notes)
    fields, options = source.request_fields(first), _options(source, task)
    unused = {name: heading for name, heading in table.header.headings.items() if name != table.columns.id}
    if table.columns.named:
        unused = {name: heading for name, heading in unused.items() if not table.columns.reads(name)}
    else:
        unused = {name: heading for name, heading in unused.items() if name not in CONTENT_FIELDS}
        acting = {name: unused.pop(name) for name in list(unused) if name in options}
        fields = {
            name: value for name, value in fields.items() if name not in unused or name in source.shared
        }
    shown = {name: "…" if name == "password" else _short(value) for name, value in fields.items()}
    yield f"The first row, id {first.id!r}, is sent as {json.dumps(shown, ensure_ascii=False)}"
    for name, heading in () if table.columns.named else acting.items():
        yield (
            f"The column {heading!r} acts as the option '{name}' of {options[name]}. If it is only data, "
            "name the columns to send with --text or --image."
        )
    cells = _first_cells(table)
    for name, heading in islice(unused.items(), SHOWN_COLUMNS):
        yield f"The column {heading!r} is ignored. {_use(name, heading, cells.get(name), table)}"
    if len(unused) > SHOWN_COLUMNS:
        yield f"So are {len(unused) - SHOWN_COLUMNS} more columns."


def _options(source: Source, task: Any) -> Mapping[str, str]:
    """Name the options that a column can set, each with its task."""
    if task is None:
        return COLUMN_OPTIONS
    own = task.options.names()
    if not source.has_own_task:
        own -= {name for names in LATER_OPTIONS.values() for name in names}
    aliases = TOKEN_LIMIT_KEYS if "max_new_tokens" in own else ()
    return dict.fromkeys({*own, *aliases, "parameters"} - {"details"}, task.name)


def _first_cells(table: Table) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for _, record in islice(table.records(), SAMPLED_ROWS):
        cells = record | cells
    return cells


def _use(name: str, heading: str, cell: Any, table: Table) -> str:
    """Give the flag that most likely suits a column, by its cells and its name."""
    keep = f"--keep {shlex.quote(heading)} copies it to the results."
    flag = next((flag for flag, form in FLAGS_BY_CELL.items() if form.search(str(cell)[:2_000])), None)
    if flag or re.search(r"image|photo|picture", name):
        return f"{flag or '--image'} {shlex.quote(heading)} sends it; {keep}"
    if ID_NAME.fullmatch(name) and table.columns.id not in table.header.headings:
        return f"--id {shlex.quote(heading)} makes it the id; {keep}"
    return f"--text {shlex.quote(f'{{{heading}}}')} sends it; {keep}"


def _short(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: "…" if name == "password" else _short(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_short, value[:SAMPLED_ROWS]), *["…"] * (len(value) > SAMPLED_ROWS)]
    return (
        f"{value[:SHOWN_CHARACTERS]}…" if isinstance(value, str) and len(value) > SHOWN_CHARACTERS else value
    )

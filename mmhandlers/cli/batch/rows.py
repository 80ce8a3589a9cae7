"""A row of a batch, and how a table's records become rows."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mmhandlers.cli.batch.columns import CONTENT_FIELDS
from mmhandlers.cli.batch.tables import Table
from mmhandlers.cli.batch.tables.grid import refuse_valueless
from mmhandlers.errors import InputError
from mmhandlers.payload.content import CONTENT
from mmhandlers.payload.request import TOKEN_LIMIT_KEYS

TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt\w*|total[ei]|totaal|summa|razem|итого|合计|合計)\W*",
    re.IGNORECASE,
)
SYNONYMS = (*CONTENT.values(), TOKEN_LIMIT_KEYS)
_SORTED = json.JSONEncoder(sort_keys=True)


@dataclass(slots=True)
class Row:
    id: str | int | None  # None only in a blank row
    where: str
    fields: dict[str, Any]
    kept: dict[str, Any] = field(default_factory=dict)
    is_blank: bool = False  # it has nothing to send
    content_hash: str = ""  # of the files that were sent; set when they are read

    @property
    def digest(self) -> str:
        """Digest the fields. Results store it, so the same fields must give it in every release."""
        fields = {name: value for name, value in self.fields.items() if name != "password"}
        return hashlib.sha256(_SORTED.encode(fields).encode()).hexdigest()[:12]


def shared_beside(shared: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Give the shared fields that a row lacks, under any of their names, and in its `parameters` too."""
    if not shared:
        return {}
    parameters = fields.get("parameters")
    own = {*fields, *(parameters if isinstance(parameters, dict) else ())}
    own |= {key for keys in SYNONYMS if own.intersection(keys) for key in keys}
    return {name: value for name, value in shared.items() if name not in own}


def table_rows(table: Table, shared: Mapping[str, Any], sends_all: bool) -> Iterator[Row]:
    """Yield a table's rows. `sends_all` is for a task that may need no content.

    Unmapped, an empty row among the others has always been a failed row, and stays one: it holds its place
    in --npy. Only those that close the table are blank.
    """
    columns, has_ids = table.columns, None
    may_be_empty = bool(columns.named) or not (table.is_json or sends_all)
    closing: list[Row] = []  # empty rows, which may turn out to be the last
    for number, (where, record) in enumerate(table.records(), start=1):
        if has_ids is None:
            has_ids = columns.id in (record if table.is_json and not columns.named else table.header.headings)
        own, row_id = columns.fields(record), record.get(columns.id)
        is_empty = may_be_empty and CONTENT_FIELDS.isdisjoint(own)
        if has_ids and row_id is None and (is_empty or _is_total(own)):
            yield Row(None, where, {}, is_blank=True)
            continue
        if has_ids != (row_id is not None) or (has_ids and (type(row_id) not in (str, int) or row_id == "")):
            raise InputError(f"{where}: give every row an id, as text or a whole number, or give none one.")
        row = Row(
            row_id if has_ids else number, where, shared_beside(shared, own) | own, columns.kept(record)
        )
        if is_empty and columns.named:
            yield replace(row, is_blank=True)
        elif is_empty and (CONTENT_FIELDS.isdisjoint(shared) or TOTAL.fullmatch(str(row_id))):
            closing.append(row)
        else:
            refuse_valueless(record, where, columns)
            yield from closing
            closing.clear()
            yield row
    yield from (replace(row, is_blank=True) for row in closing)


def _is_total(fields: Mapping[str, Any]) -> bool:
    return fields.keys() & CONTENT_FIELDS == {"text"} and bool(TOTAL.fullmatch(str(fields["text"])))

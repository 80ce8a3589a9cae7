"""The records of --out: one for each row, or one for each of its pages."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmhandlers.cli.batch.rows import Row
from mmhandlers.errors import InputError

Record = dict[str, Any]

PAGES, KEPT = "pages_in_row", "kept_columns"
# Each, with what must stay the same. Older results and endpoints lack all but the first.
FINGERPRINTS = {
    "fingerprint": "model, settings and options",
    "processor_fingerprint": "tokenizer, template and processor files",
    "model_fingerprint": "task, model and settings",
}
OWN_KEYS = {"id", "digest", "content_hash", "file", "page", "error", "embedding", "score", PAGES, KEPT}
OWN_KEYS |= {*FINGERPRINTS, "dimension", "tokens", "labels", "warnings", "usage", "given"}
CLASH = "kept_"  # before the name of a kept column that a result has too; DuckDB ignores letter case
WHOLE_ROW = ("pages", "given", "usage")  # true of a document, and not of each page


def records_of(row: Row, reply: Mapping[str, Any], files: Sequence[str | None] | None) -> list[Record]:
    """Make a row's records. `files` names its documents, where each page is to have a record."""
    ours = {"id": row.id, "digest": row.digest, "content_hash": row.content_hash}
    reply = {name: value for name, value in reply.items() if name not in ("timings", "unsupported")}
    entries = [reply] if files is None or "error" in reply else _pages(reply, files)
    return [with_kept(ours | entry | ours, row.kept) for entry in entries]


def _pages(reply: Record, files: Sequence[str | None]) -> list[Record]:
    shared = {name: value for name, value in reply.items() if name not in WHOLE_ROW}
    pages = reply.get("pages")
    if not (pages and isinstance(pages, list) and all(isinstance(page, dict) for page in pages)):
        seen = reply.get("given", {}).get("pages") or [1]
        if len(seen) > 1:
            raise InputError(
                "--per-page needs a task that answers each page, such as vl-embedding or ocr. This one "
                "answers a document as a whole, so leave it out."
            )
        pages = [{"page": seen[0]}]
    entries = []
    for page in map(dict, pages):
        index = page.pop("image", 0 if len(files) == 1 else None)
        if "generated_text" in shared and "text" in page:
            page["generated_text"] = page.pop("text")
        name = files[index] if isinstance(index, int) and index < len(files) else None
        place = ({"file": name} if name else {}) | {"page": page.get("page"), PAGES: len(pages)}
        entries.append(place | shared | page)
    return entries


def with_kept(record: Record, kept: Mapping[str, Any]) -> Record:
    """Give the record these kept columns, in place of any that it has."""
    earlier = {KEPT, *(record.get(KEPT) or ())}
    record = {name: value for name, value in record.items() if name not in earlier}
    named = {
        CLASH * (name.lower() in record or name in record or name.lower() in OWN_KEYS) + name: value
        for name, value in kept.items()
    }
    return record | named | ({KEPT: [*named]} if named else {})


def kept_of(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record.get(name) for name in record.get(KEPT) or ()}


def are_same_kept(stored: Mapping[str, Any], kept: Mapping[str, Any]) -> bool:
    return stored == kept or _unprefixed(stored) == _unprefixed(kept)


def _unprefixed(kept: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(CLASH): value for name, value in kept.items()}


def vector_of(record: Mapping[str, Any]) -> np.ndarray | None:
    """Give a record's embedding as [width], or as [tokens, width]. None where it has no such thing."""
    value = record.get("embedding")
    try:
        if isinstance(value, str):
            value = np.frombuffer(base64.b64decode(value, validate=True), "<f4")
            value = value.reshape(-1, record.get("dimension", len(value)))
            return value if "tokens" in record or len(value) > 1 else value[0]
        vector = np.asarray(value, "<f4")
    except (TypeError, ValueError):
        return None
    return vector if vector.ndim in (1, 2) and vector.size else None


def packed(record: Record) -> Record:
    """Put a record's vector into base64, which is written and read many times faster than its digits."""
    if "dimension" not in record or (vector := vector_of(record)) is None:
        return record
    return record | {"embedding": base64.b64encode(vector.tobytes()).decode()}


def json_bytes(value: Any) -> bytes:
    # Half a surrogate pair, as in a file name that is not UTF-8, becomes a JSON escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")

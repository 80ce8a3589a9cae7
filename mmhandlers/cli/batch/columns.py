"""Which of a table's columns are a row's id, its content, and data to keep."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from mmhandlers.errors import InputError
from mmhandlers.payload.content import CONTENT_KEYS
from mmhandlers.payload.request import TOKEN_LIMIT_KEYS

CONTENT_FIELDS = {*CONTENT_KEYS, "messages", "query", "documents", "source_sentence", "sentences"}
GENERATING = "vl-chat, ocr, audio-chat and projector-vqa"
# The options that an unmapped column can set, with the tasks that have them. No later option joins them.
COLUMN_OPTIONS = {
    name: tasks
    for tasks, names in {
        "every task": ("parameters", "max_pixels", "fps", "nframes", "pages", "password", "sample_rate"),
        GENERATING: (
            *TOKEN_LIMIT_KEYS,
            *("do_sample", "temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop", "system"),
            "response_format",
        ),
        "vl-embedding": (
            *("instruction", "dimensions", "max_image_side", "encoding_format", "normalize", "truncate"),
            "top_n",
        ),
        "ocr": ("mode", "schema", "markdown", "stop_loops"),
        "audio-chat": ("start", "end", "segments", "language"),
        "projector-vqa": ("context",),
    }.items()
    for name in names
}
PLACE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


@lru_cache(maxsize=1_024)
def field_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


class Columns:
    """What --id, --text, --image, --audio, --video and --keep say. With none, each column is a field."""

    def __init__(
        self, id: str | None, text: str | None, media: Mapping[str, Sequence[str]], keep: Sequence[str]
    ) -> None:
        self.id = field_name(id or "id")
        template = f"{{{text}}}" if text and "{" not in text else text or ""  # a lone name is a column
        self.media = {kind: [*map(field_name, names)] for kind, names in media.items() if names}
        # LanceDB refuses a dot in a column's name.
        self.keep = {name.strip().replace(".", "_"): field_name(name) for name in keep}
        in_text = [name for name in PLACE.findall(template) if name]
        if text is not None and not in_text:
            raise InputError('Invalid --text: name a column, as in --text "{Title}. {Description}".')
        typed = [
            *([id] if id else []),
            *in_text,
            *(name for names in media.values() for name in names),
            *keep,
        ]
        self.named = {field_name(name): name for name in typed}
        self._in_text = [*map(field_name, in_text)]
        # Only bare {} is left for str.format, so a heading is never read as an attribute or a format.
        self._format = PLACE.sub(lambda found: "{}" if found[1] else found[0][0] * 2, template)
        self.maps_content = bool(in_text or self.media)

    def is_header(self, names: Collection[str]) -> bool:
        has_content = self.maps_content or not CONTENT_FIELDS.isdisjoint(names)
        return has_content and all(name in names for name in self.named)

    def reads(self, name: str) -> bool:
        """Tell whether a column's cells can reach a request or a result."""
        if name in self.named or name == self.id:
            return True
        is_content = name in CONTENT_FIELDS and not self.maps_content
        return is_content or (name in COLUMN_OPTIONS and not self.named)

    def sends(self, name: str) -> bool:
        """Tell whether a column's cells are content for the model."""
        if not self.maps_content:
            return name in CONTENT_FIELDS
        return name in self._in_text or any(name in names for names in self.media.values())

    def fields(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Make a row's request fields from its cells."""
        if not self.named:
            # A list of objects that all have a role would be read as a conversation.
            return {name: value for name, value in record.items() if name not in ("id", "role")}
        if not self.maps_content:
            return {name: value for name, value in record.items() if name in CONTENT_FIELDS}
        fields: dict[str, Any] = {}
        for kind, names in self.media.items():
            if sources := [each for name in names for each in _listed(record.get(name)) if each]:
                fields[kind] = sources[0] if len(sources) == 1 else sources
        return fields | ({"text": text} if (text := self._text(record)) else {})

    def kept(self, record: Mapping[str, Any]) -> dict[str, Any]:
        cells = {typed: record.get(name) for typed, name in self.keep.items()}
        return {typed: str(cell) if isinstance(cell, str) else cell for typed, cell in cells.items()}

    def _text(self, record: Mapping[str, Any]) -> str:
        """Fill the template. Where all its cells are empty there is no text, not just its punctuation."""
        cells = [_cell_text(record.get(name, "")) for name in self._in_text]
        return self._format.format(*cells).strip() if any(cells) else ""


def _cell_text(cell: Any) -> str:
    return cell.strip() if isinstance(cell, str) else ", ".join(str(each).strip() for each in _listed(cell))


def _listed(cell: Any) -> list[Any]:
    return [each for each in (cell if isinstance(cell, list) else [cell]) if each is not None]

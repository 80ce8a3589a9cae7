"""The rows of a batch, with their ids, and the request item that each becomes."""

import base64
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mmhandlers.cli.batch.tables import CONTENT_FIELDS, read_table
from mmhandlers.cli.markdown import asking_for_figures
from mmhandlers.errors import InputError
from mmhandlers.media.sniff import detect_kind
from mmhandlers.media.sources import MAX_PATH_CHARS
from mmhandlers.payload.content import CONTENT, MEDIA
from mmhandlers.payload.request import TOKEN_LIMIT_KEYS

logger = logging.getLogger(__name__)

MEDIA_FIELDS = {key for kind in MEDIA for key in CONTENT[kind]}
TEXT_SUFFIXES = (".txt", ".md")
CLUTTER = ("Thumbs.db", "desktop.ini")
# Options that came after the first release. A table may well have had a column of such a name all along.
LATER_OPTIONS = {
    "audio": ("track", "channel", "channels", "vad", "timestamps", "subtitles", "translate", "vocabulary"),
    "image": ("verify", "layout", "rotate", "blocks", "figures", "headers", "footers", "join_tables"),
}
MOST_NAMES = 20  # of fields, in the line that describes the input


@dataclass(frozen=True)
class Row:
    id: str | int
    where: str
    fields: dict[str, Any]

    @property
    def digest(self) -> str:
        """Digest the fields. Results store it, so the same fields must give it in every release."""
        fields = {name: value for name, value in self.fields.items() if name != "password"}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]


class Source:
    def __init__(
        self,
        path: Path,
        shared: Mapping[str, str],
        outputs: Iterable[Path | None],
        wants_figures: bool = False,
        has_own_task: bool = False,
    ) -> None:
        if not path.exists():
            raise InputError(f"There is no {path}. Name a folder, a CSV file or a JSON Lines file.")
        self.path = path
        self.shared = shared
        self.wants_figures = wants_figures
        self.later_options = {} if has_own_task else LATER_OPTIONS  # its own options may have these names
        self.outputs = [output.resolve() for output in outputs if output]
        self.is_folder = path.is_dir()
        self.names: dict[str, None] = {}

    def rows(self) -> Iterator[Row]:
        rows = self._files() if self.is_folder else self._records()
        if (first := next(rows, None)) is None:
            raise InputError(f"{self.path} holds nothing to answer.")
        return chain([first], rows)

    def describe(self) -> None:
        """Say how the columns were read, so that a misnamed one is seen before hours of work."""
        if others := [name for name in self.names if name not in CONTENT_FIELDS]:
            content = [name for name in self.names if name in CONTENT_FIELDS]
            logger.warning(
                "The model reads %s. It ignores %s, unless they are options of its task.", content, others
            )

    def _files(self) -> Iterator[Row]:
        def refuse(error: OSError) -> None:
            raise error

        for folder, folders, names in os.walk(self.path, onerror=refuse, followlinks=True):
            here = Path(folder).resolve()
            folders[:] = sorted(
                name
                for name in folders
                if name[0] != "."
                and not here.is_relative_to((here / name).resolve())
                and (here / name).resolve() not in self.outputs
            )
            for name in sorted(names):
                if name[0] != "." and name not in CLUTTER and (here / name).resolve() not in self.outputs:
                    relative = Path(folder, name).relative_to(self.path).as_posix()
                    yield Row(relative, relative, dict(self.shared))

    def _records(self) -> Iterator[Row]:
        has_ids = None
        for number, (line, fields) in enumerate(read_table(self.path), start=1):
            where = f"{self.path}, line {line}"
            has_ids = "id" in fields if has_ids is None else has_ids
            if has_ids != ("id" in fields) or (
                has_ids and (type(fields["id"]) not in (str, int) or fields["id"] == "")
            ):
                raise InputError(
                    f"{where}: give every row an id, as text or a whole number, or give none one."
                )
            row_id = fields.pop("id", number)
            if len(self.names) < MOST_NAMES:
                self.names |= dict.fromkeys(fields)
            fields.pop("role", None)  # a list of objects that all have one would be read as a conversation
            yield Row(row_id, where, self._shared_beside(fields) | fields)

    def _shared_beside(self, fields: dict[str, Any]) -> dict[str, str]:
        """The shared fields that the row lacks, under any of their names, and in its `parameters` too."""
        parameters = fields.get("parameters")
        own = {*fields, *(parameters if isinstance(parameters, dict) else ())}
        own |= {
            key for keys in (*CONTENT.values(), TOKEN_LIMIT_KEYS) if own.intersection(keys) for key in keys
        }
        return {name: value for name, value in self.shared.items() if name not in own}

    def item(self, row: Row) -> dict[str, Any]:
        """The row with its files read. They are the user's own, so the guard on paths does not apply."""
        item = dict(row.fields)
        for kind, names in self.later_options.items():
            if item.keys() & {*CONTENT[kind], "messages"}:
                item = {name: value for name, value in item.items() if name not in names}
                shared = self._shared_beside({"parameters": item.get("parameters")})
                item |= {name: shared[name] for name in names if name in shared}
        for name in item.keys() & MEDIA_FIELDS:
            # A path from the command line starts from the working folder.
            start = Path() if item[name] is self.shared.get(name) else self.path.parent
            if isinstance(item[name], list):
                item[name] = [_embedded(each, start, name) for each in item[name]]
            else:
                item[name] = _embedded(item[name], start, name)
        if self.is_folder:
            name, value = _file_field(self.path / str(row.id))
            if item.keys() & CONTENT[name]:
                raise InputError(
                    f"The file is the row's {name}, and so is an --option. Leave that option out."
                )
            item[name] = value
        item = asking_for_figures(item) if self.wants_figures else item
        return item | {"details": True}  # for the fingerprint, and the reason an answer ended


def _file_field(path: Path) -> tuple[str, str]:
    data = _read(path, "The file")
    if path.suffix.lower() in TEXT_SUFFIXES:
        try:
            return "text", data.decode(json.detect_encoding(data))
        except UnicodeError:
            raise InputError("The file is not Unicode text. Save it as UTF-8.") from None
    kind = detect_kind(data)
    return "image" if kind == "document" else kind, base64.b64encode(data).decode()


def _embedded(value: Any, start: Path, field: str) -> Any:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_PATH_CHARS:
        return value
    if value.lower().startswith(("http://", "https://", "data:")):
        return value
    name = url2pathname(urlsplit(value).path) if value.lower().startswith("file:") else value
    spellings = [start / os.path.expanduser(each) for each in (name, name.replace("\\", "/"))]  # noqa: PTH111
    path = next(filter(os.path.exists, spellings), None)
    if path is None and "." not in value:
        return value  # base64, which has no dot
    return base64.b64encode(_read(path or spellings[0], f"Invalid {field}: {spellings[0]}")).decode()


def _read(path: Path, subject: str) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{subject} is missing, or is not a plain file.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{subject} could not be read: {error.strerror}.") from None
    if not data:
        raise InputError(f"{subject} is empty.")
    return data

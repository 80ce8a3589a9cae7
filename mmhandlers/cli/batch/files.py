"""The user's files: their content, its hash and its kind. One that has not changed is not read twice."""

import hashlib
import io
import mimetypes
import os
import stat
import time
from collections.abc import Callable
from typing import Any, BinaryIO
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mmhandlers.cli.batch.cache import Cache
from mmhandlers.cli.batch.tables.text import encoding_of
from mmhandlers.errors import InputError
from mmhandlers.media.sniff import detect_kind, image_format, is_pdf
from mmhandlers.media.sources import MAX_PATH_CHARS
from mmhandlers.settings import MB

UNREADABLE = "unreadable"  # in place of a hash or a kind
TEXT_SUFFIXES = (".txt", ".md")
# A file of such a name that holds no media is damaged, which is a failure and no reason to skip it.
MEDIA_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".pdf"),
    *(".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".mp4", ".mov", ".mkv", ".webm", ".avi"),
)
SIGNATURE_BYTES = 1_024
MOST_SNIFFED_BYTES = 200 * MB  # a larger file that is no picture is told by its name
# A file system's clock ticks, so a file that was changed just now may change again under the same stamp.
FINE_TICK_NS, COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Files:
    """Paths are plain strings here: pathlib would take most of the time of a run with nothing to do."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    def hash(self, path: str) -> str:
        return self._fact("hash", path, lambda file: hashlib.file_digest(file, "sha256").hexdigest())

    def kind(self, path: str) -> str:
        """Give the request field that a file belongs in, UNREADABLE, or "" for one that belongs in none."""
        return self._fact("kind", path, lambda file: _kind(path, file))

    def needs(self, encoding: str, path: str) -> bool:
        """Tell whether a text is read in the encoding that was named, and not as Unicode."""

        def find(file: BinaryIO) -> str:
            data = file.read()
            used = encoding_of(io.BytesIO(data), encoding)
            return "" if data.isascii() and data.decode(used, "replace") == data.decode() else used

        return self._fact(encoding, path, find) == encoding

    def read(self, path: str, subject: str) -> tuple[bytes, str]:
        """Give the content with its own hash, which a later change to the file cannot make wrong."""
        try:
            if not (stamp := _stamp(path)):
                raise InputError(f"{subject} is missing, or is not a plain file.")
            with open(path, "rb") as file:
                data = file.read()
        except OSError as error:
            raise InputError(f"{subject} could not be read: {error.strerror}.") from None
        if not data:
            raise InputError(f"{subject} is empty.")
        digest = hashlib.sha256(data).hexdigest()
        self._remember("hash", path, stamp, digest)
        return data, digest

    def _fact(self, name: str, path: str, find: Callable[[Any], str]) -> str:
        if not (stamp := _stamp(path)):
            return UNREADABLE
        if (value := self.cache.get(f"{name} {path}", stamp[0])) is None:
            try:
                with open(path, "rb") as file:
                    value = find(file)
            except OSError:
                return UNREADABLE
            self._remember(name, path, stamp, value)
        return value

    def _remember(self, name: str, path: str, stamp: tuple[str, bool], value: str) -> None:
        if stamp[1]:
            self.cache.put(f"{name} {path}", stamp[0], value)


def _stamp(path: str) -> tuple[str, bool] | None:
    """Give what any change to a plain file changes, and whether that was long enough ago to be relied on."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    changed = status.st_ctime_ns  # unlike mtime, no copy preserves it
    tick = FINE_TICK_NS if changed % 1_000_000_000 else COARSE_TICK_NS
    stamp = f"{status.st_size} {status.st_mtime_ns} {changed} {status.st_ino}"
    return stamp, abs(time.time_ns() - changed) > tick


def _kind(path: str, file: BinaryIO) -> str:
    start = file.read(SIGNATURE_BYTES)
    if path.lower().endswith(TEXT_SUFFIXES):
        return "text" if start else ""
    if is_pdf(start) or image_format(start):
        return "image"
    if file.seek(0, os.SEEK_END) > MOST_SNIFFED_BYTES:
        family = (mimetypes.guess_type(path)[0] or "").partition("/")[0]
        return family if family in ("audio", "video") else ""
    file.seek(0)
    try:
        return detect_kind(file.read())
    except InputError:
        return UNREADABLE if path.lower().endswith(MEDIA_SUFFIXES) else ""


def local_path(value: Any, start: str) -> str | None:
    """Give the file that a media field names, which may be missing. None for a URL, or for data."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_PATH_CHARS:
        return None
    if value[:8].lower().startswith(("http://", "https://", "data:")):
        return None
    name = url2pathname(urlsplit(value).path) if value[:5].lower() == "file:" else value
    if "." in value and "\\" not in name and name[:1] != "~":  # as nearly always, one spelling
        return os.path.join(start, name)
    spellings = [os.path.join(start, os.path.expanduser(each)) for each in (name, name.replace("\\", "/"))]
    return next(
        filter(os.path.exists, spellings), spellings[0] if "." in value else None
    )  # base64 has no dot

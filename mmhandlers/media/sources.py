"""From whatever a media field holds to the bytes of a file."""

import binascii
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from mmhandlers.errors import MediaError
from mmhandlers.media.budget import Budget
from mmhandlers.media.fetch import fetch

MAX_PATH_CHARS = 4096
LINE_WIDTHS = (60, 64, 72, 76, 80)  # at which encoders wrap base64
SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,30})://", re.IGNORECASE)
DATA_URI = re.compile(r"data:(.{0,1000}?;\s*base64\s*,|[^,]{0,1000},)", re.IGNORECASE)
# "/etc/hosts" is valid base64 too, but only JPEG ("/9j/") and MPEG audio ("//") really start with "/".
ABSOLUTE_PATH = re.compile(r"/(?!9j/|/)[^+=\s]{0,255}")

NOT_BASE64 = (
    "the text is not valid base64. Encode the file again; if spaces stand where '+' should, URL-encode it."
)
# One text for a path that is missing, unreadable or out of bounds, so that it tells nothing about the disk.
NOT_A_SOURCE = (
    "the text is not valid base64, a data URI, an http(s) URL or the path of a readable file under "
    "MMHANDLERS_ALLOWED_MEDIA_DIR. Send the file in one of these forms."
)


def read_source(source: str | bytes, budget: Budget) -> bytes:
    """Read raw bytes, base64, a data URI, an http(s) URL, or a path or file:// URL in the allowed folder."""
    budget.check_time()
    data = _read_text(source.strip(), budget) if isinstance(source, str) else _paid(source, budget)
    if not data:
        raise MediaError("the file is empty. Send its content.")
    return data


def _paid(data: bytes, budget: Budget) -> bytes:
    budget.spend_file(len(data))
    return data


def _read_text(text: str, budget: Budget) -> bytes:
    if header := DATA_URI.match(text):
        return _paid(_read_data_uri(text, header, budget), budget)
    if scheme := SCHEME.match(text):
        return _read_url(text, scheme[1].lower(), budget)
    if (data := _read_file(text, budget)) is not None:
        return data
    _check_encoded_size(text, 0, budget)
    if ABSOLUTE_PATH.fullmatch(text) or (data := _decode_base64(text)) is None:
        raise MediaError(NOT_BASE64 if len(text) > MAX_PATH_CHARS else NOT_A_SOURCE)
    return _paid(data, budget)


def _read_url(url: str, scheme: str, budget: Budget) -> bytes:
    if scheme in ("http", "https"):
        return fetch(url, budget)
    local = re.fullmatch(r"file://(?:localhost)?(/.*)", url, re.IGNORECASE)
    data = _read_file(unquote(local[1]), budget) if local and len(url) <= MAX_PATH_CHARS else None
    if data is None:
        raise MediaError(NOT_A_SOURCE)
    return data


def _read_data_uri(uri: str, header: re.Match[str], budget: Budget) -> bytes:
    _check_encoded_size(uri, header.end(), budget)
    body = uri[header.end() :]
    if not re.search(r";\s*base64\s*,$", header[1], re.IGNORECASE):
        return unquote_to_bytes(body.encode(errors="replace"))
    data = _decode_base64(body)
    if data is None:
        raise MediaError(NOT_BASE64)
    return data


def _check_encoded_size(text: str, start: int, budget: Budget) -> None:
    """Refuse text that must decode to too many bytes, before any copy of it is made."""
    if len(text) > MAX_PATH_CHARS:
        filler = sum(text.count(blank, start) for blank in "\n\r ") + 2 * text.count("%", start)
        budget.check_file((len(text) - start - filler - 2) * 3 // 4)


def _decode_base64(text: str) -> bytes | None:
    """Decode, or give None. Skipping a stray character would shift every byte after it."""
    if "%" in text:
        text = re.sub("%(2B|2F|3D|0A|0D)", lambda escape: unquote(escape[0]), text, flags=re.IGNORECASE)
    lines = [line.strip() for line in text.strip().splitlines()]
    if len(lines) == 1 and (width := lines[0].find(" ")) in LINE_WIDTHS:
        # A shell or YAML joined the lines with spaces. Spaces anywhere else were once '+'.
        lines = lines[0].split(" ")
        if any(len(line) != width for line in lines[:-1]) or len(lines[-1]) > width:
            return None
    digits = "".join(lines).rstrip("=")
    if "-" in digits or "_" in digits:
        if "+" in digits or "/" in digits:
            return None
        digits = digits.replace("-", "+").replace("_", "/")
    try:
        return binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        return None


def _read_file(name: str, budget: Budget) -> bytes | None:
    """The content of a regular file under the allowed folder, else None."""
    folder = budget.settings.allowed_media_dir
    if folder is None or len(name) > MAX_PATH_CHARS:
        return None
    try:
        path = Path(os.path.realpath(folder / name))
        # Resolved twice, because realpath gives up at a loop of links and leaves the later ones in place.
        if not path.is_relative_to(folder.resolve()) or os.path.realpath(path, strict=True) != str(path):
            return None
        file = open(path, "rb", opener=_open_plainly)  # noqa: SIM115
    except (OSError, ValueError):
        return None
    with file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return None
        budget.spend_file(status.st_size)
        return file.read(status.st_size)


def _open_plainly(path: str, flags: int) -> int:
    """Neither wait on a pipe, nor follow a link that was swapped in after the check."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0))

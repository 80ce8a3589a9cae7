"""The record of what pack wrote, by which a later pack tells its own files from the user's."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

MANIFEST = "mmhandlers/packed.json"
OWN_LINES = b"# Add your own requirements below this line: `mmhandlers pack` keeps them.\n"


def split_own_lines(content: bytes) -> tuple[bytes, bytes]:
    """Our part of a file, and the user's. Git on Windows may have changed the line ends."""
    ours, marker, theirs = content.replace(b"\r\n", b"\n").partition(b"\n" + OWN_LINES)
    return ours + marker, theirs


def digest(content: bytes) -> str:
    return hashlib.sha256(split_own_lines(content)[0]).hexdigest()


def manifest_of(files: Mapping[str, bytes], earlier: Mapping[str, str]) -> bytes:
    """`earlier` holds the digests of what an earlier pack wrote, and this one leaves in place."""
    digests = {**earlier, **{name: digest(files[name]) for name in files}}
    return json.dumps({"files": dict(sorted(digests.items()))}, indent=1).encode() + b"\n"


def read_manifest(folder: Path) -> dict[str, str]:
    """Read the digests. With no readable record, every file counts as the user's."""
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}

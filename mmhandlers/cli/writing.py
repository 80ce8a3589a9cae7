"""Write files so that a failure, such as a full disk, names the file and leaves no draft behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Give a draft, which takes the target's place once it is whole."""
    draft = target.with_name(f".{target.name}.part")
    try:
        with naming_file(target), draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)

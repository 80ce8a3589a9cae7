"""List the files of a folder, in one order everywhere."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import translate
from itertools import accumulate
from pathlib import Path

CLUTTER = ("Thumbs.db", "desktop.ini")


class Patterns:
    """Shell patterns, in any letter case. One fits a file's name, its path, or those of a folder above it."""

    def __init__(self, patterns: Sequence[str]) -> None:
        plain = [each.replace("\\", "/").removeprefix("./").rstrip("/") for each in patterns]
        # `*` already crosses folders; `**/` may also stand for none.
        forms = {form for each in plain for form in (each, each.replace("**/", ""))}
        self._any = re.compile("|".join(map(translate, forms)), re.IGNORECASE) if forms else None

    def __bool__(self) -> bool:
        return self._any is not None

    def fit(self, relative: str) -> bool:
        if self._any is None:
            return False
        parts = relative.split("/")
        return any(map(self._any.match, (*parts, *accumulate(parts, "{}/{}".format))))


def files_in(root: Path, include: Patterns, exclude: Patterns, outputs: Sequence[Path]) -> Iterator[str]:
    """Yield paths from `root`, less hidden files, the run's own outputs and links that lead in a circle."""

    def refuse(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder).resolve()
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "."
            and not exclude.fit(prefix + name)
            and not here.is_relative_to((here / name).resolve())
            and (here / name).resolve() not in outputs
        )
        unwanted = {*CLUTTER, *(output.name for output in outputs if output.parent == here)}
        for name in sorted(names):
            is_chosen = (not include or include.fit(prefix + name)) and not exclude.fit(prefix + name)
            if name[0] != "." and name not in unwanted and is_chosen:
                yield prefix + name


def broken_link_above(root: Path, relative: str, exclude: Patterns) -> Path | None:
    """Find a link on the way to a file that leads nowhere, as when its drive is not mounted."""
    for above in accumulate(relative.split("/")[:-1], "{}/{}".format):
        if not (path := root / above).exists() and path.is_symlink() and not exclude.fit(above):
            return path
    return None

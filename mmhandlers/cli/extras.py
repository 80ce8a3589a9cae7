"""Say which extra to install, where a file's format needs one."""

from importlib.util import find_spec
from pathlib import Path

from mmhandlers.errors import StartupError


def require_tables(path: Path, plain_suffix: str) -> None:
    if not all(map(find_spec, ("openpyxl", "pyarrow"))):
        raise StartupError(
            f"{path} needs the extra 'tables'. Save it as {plain_suffix}, or run "
            "pip install '.[tables]' in a clone."
        )

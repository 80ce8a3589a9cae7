"""Log a field that nothing reads, once, with the name that was probably meant."""

import difflib
import logging
import re
from collections.abc import Set
from typing import Any

logger = logging.getLogger(__name__)

MOST_REPORTS = 256  # callers choose the names, so the memory and the log need a bound
FIELD_NAME = re.compile(r"[A-Za-z_][\w -]{0,31}", re.ASCII)
_reported: set[str] = set()


def report_unknown(names: Set[Any], known: Set[str]) -> None:
    for unknown in names - known:
        # Anything else may be a payload or a secret in the wrong place.
        name = unknown if isinstance(unknown, str) and FIELD_NAME.fullmatch(unknown) else "(not a name)"
        if name in _reported or len(_reported) >= MOST_REPORTS:
            continue
        _reported.add(name)
        nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
        logger.warning("Ignoring the unknown field '%s'; the nearest known one is '%s'.", name, nearest)

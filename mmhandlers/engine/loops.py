"""Tell a model that is stuck from a page that really repeats itself."""

import re

import numpy as np

from mmhandlers.models.base import Model

CHECK_EVERY = 32  # tokens
LONGEST_UNIT = 400  # tokens
TABLE_MARKUP = re.compile(r"[|\t]|</?t[dr]\b|<(?:nl|[a-z]cel)>")
# (repeats, tokens) that must both be reached. A page may well hold 50 rows that are all the same.
TEXT_LIMITS = ((64, 256), (6, 2048))
TABLE_LIMITS = ((128, 1024),)
SHORTEST_LOOP = min(tokens for _, tokens in TEXT_LIMITS)


def is_looping(tokens: list[int], model: Model) -> bool:
    if len(tokens) % CHECK_EVERY or len(tokens) < SHORTEST_LOOP:
        return False
    backwards = np.array([token for token in reversed(tokens) if token not in model.layout_ids])
    for unit in (np.flatnonzero(backwards[1 : LONGEST_UNIT + 1] == backwards[:1]) + 1).tolist():
        same = backwards[unit:] == backwards[:-unit]
        span = unit + (len(same) if same.all() else int(same.argmin()))
        if span >= max(SHORTEST_LOOP, 2 * unit):  # the shortest unit that explains the tail decides
            is_table = TABLE_MARKUP.search(model.text_of(backwards[: 2 * unit][::-1].tolist()))
            limits = TABLE_LIMITS if is_table else TEXT_LIMITS
            return any(span >= max(repeats * unit, least) for repeats, least in limits)
    return False

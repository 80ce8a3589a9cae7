"""Where an answer's text ends, and what the caller is told when that was not the model's choice."""

import re
from collections.abc import Sequence

import numpy as np

from mmhandlers.processing.builder import PromptBuilder
from mmhandlers.processing.jobs import FinishReason

CHECK_EVERY = 32  # tokens
LONGEST_UNIT = 400  # tokens
TABLE_MARKUP = re.compile(r"[|\t]|</?t[dr]\b|<(?:nl|[a-z]cel)>")
# (repeats, tokens) that must both be reached. A page may well hold 50 rows that are all the same.
TEXT_LIMITS = ((64, 256), (6, 2048))
TABLE_LIMITS = ((128, 1024),)
SHORTEST_LOOP = min(tokens for _, tokens in TEXT_LIMITS)


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def certain_part(text: str, stops: Sequence[str]) -> str:
    """Trim an unfinished text of half a character, and of what may turn out to open a stop string."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    openings = (end for stop in stops for end in range(len(stop)) if text.endswith(stop[:end]))
    return text[: len(text) - max(openings, default=0)]


def ending_warnings(reason: FinishReason, written: int, fills_context: bool) -> tuple[str, ...]:
    if reason == "repetition":
        return ("The model fell into repeating itself and was stopped. Try a 'repetition_penalty'.",)
    if reason == "length" and fills_context:
        return (f"The answer was cut after {written} tokens, at the end of the model's context.",)
    if reason == "length":
        return (f"The answer was cut after {written} tokens. Raise 'max_new_tokens' for the rest.",)
    return ()


def is_looping(tokens: list[int], builder: PromptBuilder) -> bool:
    """Tell a model that is stuck from a page that really repeats itself."""
    if len(tokens) % CHECK_EVERY or len(tokens) < SHORTEST_LOOP:
        return False
    backwards = np.array([token for token in reversed(tokens) if token not in builder.location_ids])
    for unit in (np.flatnonzero(backwards[1 : LONGEST_UNIT + 1] == backwards[:1]) + 1).tolist():
        same = backwards[unit:] == backwards[:-unit]
        span = unit + (len(same) if same.all() else int(same.argmin()))
        if span >= max(SHORTEST_LOOP, 2 * unit):  # the shortest unit that explains the tail decides
            is_table = TABLE_MARKUP.search(builder.text_of(backwards[: 2 * unit][::-1].tolist()))
            limits = TABLE_LIMITS if is_table else TEXT_LIMITS
            return any(span >= max(repeats * unit, least) for repeats, least in limits)
    return False

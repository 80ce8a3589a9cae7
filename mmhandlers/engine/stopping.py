"""Where an answer's text ends, and what the caller is told when that was not the model's choice."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmhandlers.processing.builder import PromptBuilder
from mmhandlers.processing.jobs import FinishReason

CHECK_EVERY = 32  # tokens
LONGEST_UNIT = 400  # tokens
UNITS = np.arange(1, LONGEST_UNIT + 1)
TABLE_MARKUP = re.compile(r"[|\t]|</?t[dr]\b|<(?:nl|[a-z]cel)>")
# (repeats, tokens) that must both be reached. A page may well hold 50 rows that are all the same.
TEXT_LIMITS = ((64, 256), (6, 2048))
TABLE_LIMITS = ((128, 1024),)
SHORTEST_LOOP = min(tokens for _, tokens in TEXT_LIMITS)


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


class StopWatcher:
    """Looks for stop strings in a text that arrives in pieces. It keeps only what may open one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.has_found = False
        self._held = ""

    def add(self, piece: str) -> str:
        """Give the text that is now sure to be in the answer."""
        text = self._held + piece
        if any(stop in text for stop in self.stops):
            self.has_found = True
            return before_stop(text, self.stops)
        openings = (end for stop in self.stops for end in range(len(stop)) if text.endswith(stop[:end]))
        certain = len(text) - max(openings, default=0)
        self._held = text[certain:]
        return text[:certain]


def ending_warnings(reason: FinishReason, written: int, fills_context: bool) -> tuple[str, ...]:
    if reason == "repetition":
        return ("The model fell into repeating itself and was stopped. Try a 'repetition_penalty'.",)
    if reason == "length" and fills_context:
        return (f"The answer was cut after {written} tokens, at the end of the model's context.",)
    if reason == "length":
        return (f"The answer was cut after {written} tokens. Raise 'max_new_tokens' for the rest.",)
    return ()


class LoopWatcher:
    """Tells a model that is stuck from a page that really repeats itself. It reads each token once."""

    def __init__(self, builder: PromptBuilder) -> None:
        self.builder = builder
        self._recent = np.full(2 * LONGEST_UNIT, -1)
        # For each unit, from 1: how many of the last tokens equal the one that stands a unit before them.
        self._runs = np.zeros(LONGEST_UNIT, int)

    def add(self, tokens: Iterable[int]) -> bool:
        """Take the next few tokens, and say whether the answer now ends in a loop."""
        new = np.array([token for token in tokens if token not in self.builder.location_ids], int)
        if not len(new):
            return False
        known = np.concatenate([self._recent, new])
        backwards = known[::-1]
        same = sliding_window_view(backwards, len(new))[UNITS] == new[::-1]
        self._runs = np.where(same.all(axis=1), self._runs + len(new), same.argmin(axis=1))
        self._recent = known[len(new) :]
        spans = UNITS + self._runs
        for unit in UNITS[spans >= np.maximum(SHORTEST_LOOP, 2 * UNITS)][:1]:  # the shortest decides
            is_table = TABLE_MARKUP.search(self.builder.text_of(self._recent[-2 * unit :].tolist()))
            limits = TABLE_LIMITS if is_table else TEXT_LIMITS
            return any(spans[unit - 1] >= max(repeats * unit, least) for repeats, least in limits)
        return False

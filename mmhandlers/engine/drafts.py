"""Guess an answer's next tokens from a text that it quotes, and choose which guesses are worth a row."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

LONGEST_DRAFT = 15  # tokens
LONGEST_KEY = 3  # tokens by which a place in the text is looked up
# The chance that the text goes on as the answer does, by how many tokens they have just had in common.
FIRST_CHANCES = (0.0, 0.3, 0.5, 0.7, 0.8, 0.8, 0.8, 0.85)
LEARNING_RATE = 1 / 16


class Guess(NamedTuple):
    token: int
    chance: float  # that it and the guesses before it are all right


class Proposer:
    """Follows an answer through a text. It reads each token once, at a cost that the answer never raises.

    It learns its chances from every token, drafted or not, so drafts that stopped can begin again.
    """

    def __init__(self, text: Sequence[int], answer: list[int]) -> None:
        """`answer` is the list to which the answer's tokens are added."""
        self._text = text = tuple(text)
        self._answer = answer
        self._ends: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for size in range(1, LONGEST_KEY + 1):
            for end in range(size, len(text)):
                self._ends[text[end - size : end]].append(end)
        self._chances = list(FIRST_CHANCES)
        self._read = 0  # tokens of the answer
        self._place = 0  # of the text's next token
        self._run = 0  # tokens before that place which the answer ends with
        self._anchor = 0  # where the last sure match ended

    def guesses(self) -> Iterator[Guess]:
        """Yield the tokens that may follow the answer so far. Their chances only fall."""
        while self._read < len(self._answer):
            self._read += 1
            self._follow(tuple(self._answer[max(0, self._read - LONGEST_KEY) : self._read]))
        chance, stop = 1.0, self._place + LONGEST_DRAFT if self._run else 0
        for run, token in enumerate(self._text[self._place : stop], self._run):
            chance *= self._chances[min(run, len(FIRST_CHANCES) - 1)]
            yield Guess(token, chance)

    def _follow(self, last: tuple[int, ...]) -> None:
        is_right = False
        if self._run and self._place < len(self._text):
            is_right, kind = self._text[self._place] == last[-1], min(self._run, len(FIRST_CHANCES) - 1)
            self._chances[kind] += (is_right - self._chances[kind]) * LEARNING_RATE
        self._place, self._run = (self._place + 1, self._run + 1) if is_right else (self._place, 0)
        for size in range(len(last), self._run, -1):
            if ends := self._ends.get(last[-size:]):  # a page is read in order, so the next such place
                self._place, self._run = ends[bisect_left(ends, self._anchor) % len(ends)], size
                break
        if self._run >= LONGEST_KEY:
            self._anchor = self._place


@dataclass(frozen=True)
class Drafting:
    """What guesses cost on a device. The unit is the part of a decode step that its rows do not change."""

    row_cost: float
    step_cost: float  # of having any guess in the step
    most_rows: Callable[[int], int]  # of a step whose longest row has so many tokens

    def choose(self, offers: list[Iterator[Guess]], width: int) -> list[tuple[int, ...]]:
        """Give a draft for each sequence of a step, so that it is likely to write the most for its cost."""
        count = len(offers)
        drafts: list[tuple[int, ...]] = [()] * count
        if (spare := self.most_rows(width) - count) <= 0:
            return drafts
        tokens, cost = float(count), 1 + count * self.row_cost
        plain_rate, cost = tokens / cost, cost + self.step_cost
        ranked = []
        for row, offer in enumerate(offers):
            for place, (token, chance) in enumerate(offer):
                if chance <= self.row_cost * plain_rate:
                    break
                ranked.append((-chance, place, row, token))
        for negated, _, row, token in sorted(ranked)[:spare]:
            if -negated <= self.row_cost * tokens / cost:
                break
            tokens, cost = tokens - negated, cost + self.row_cost
            drafts[row] += (token,)
        return drafts if tokens / cost > plain_rate else [()] * count

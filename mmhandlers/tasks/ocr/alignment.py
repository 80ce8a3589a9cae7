"""Pair each word and number of a page's text layer with one of the answer, in any order. Each counts once."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mmhandlers.tasks.ocr.blocks import Block
from mmhandlers.tasks.ocr.tables import Table
from mmhandlers.tasks.ocr.tokens import MINUS, Layer, Token, tokens_in

RUNS = (6, 3, 2, 1)  # the longest are paired first, so that context tells equal numbers apart
NEAREST = 24  # places that are weighed for a run
PARAGRAPH = 200  # characters
MOST_PIECES, MOST_LETTERS = 3, 32  # of one word that was spaced out
INLINE_MATH = re.compile(r"\$[^$\n]{0,300}?[\\^_{][^$\n]{0,300}\$")


class Cell(NamedTuple):
    """A table's cell, or the whole of any other block."""

    text: str
    block: int
    place: tuple[int, int] | None = None


class Alignment:
    def __init__(self, layer: Layer, blocks: list[Block]) -> None:
        self.layer, self.blocks = layer, blocks
        self.cells = [cell for number, block in enumerate(blocks) for cell in _cells(block, number)]
        self.tokens = [
            token for number, cell in enumerate(self.cells) for token in tokens_in(cell.text, number)
        ]
        self.pairs: dict[int, int] = {}  # from the layer's tokens to the answer's
        self.used: set[int] = set()
        for length in RUNS:
            self._pair_runs(length)
        self._pair_respaced()
        self._pair_in_formulas()

    def cell_of(self, token: int) -> Cell:
        """Where the answer has a token of the layer."""
        return self.cells[self.tokens[self.pairs[token]].owner]

    @property
    def worth(self) -> int:
        """What the answer has of the page, less what it has that the page has not."""
        return len(self.pairs) - (len(self.tokens) - len(self.used))

    def _pair_runs(self, length: int) -> None:
        wanted, written = ([token.key for token in side] for side in (self.layer.tokens, self.tokens))
        places: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for place in range(len(written) - length + 1):
            if self.used.isdisjoint(range(place, place + length)):
                places[tuple(written[place : place + length])].append(place)
        for start in range(len(wanted) - length + 1):
            found = places.get(tuple(wanted[start : start + length]))
            if found and not any(token in self.pairs for token in range(start, start + length)):
                best = self._best(start, length, found)
                for token, place in zip(range(start, len(wanted)), range(best, len(written)), strict=False):
                    if token in self.pairs or place in self.used or wanted[token] != written[place]:
                        break
                    self.pairs[token] = place
                    self.used.add(place)

    def _best(self, token: int, length: int, places: list[int]) -> int:
        """Choose among equal runs: by the block's box, then by what the tokens around are paired with.

        Where none is free, it gives the answer's end.
        """
        around = (step * side for step in range(1, 9) for side in (-1, 1))
        expected = next((self.pairs[token + step] - step for step in around if token + step in self.pairs), 0)
        middle = bisect_left(places, expected)
        near = places[max(0, middle - NEAREST) : middle + NEAREST]
        free = [place for place in near if self.used.isdisjoint(range(place, place + length))]

        def is_outside(place: int) -> bool | None:
            box = self.blocks[self.cells[self.tokens[place].owner].block].box
            return box and not self.layer.word(token).box.share_in(box)

        def is_chance(place: int) -> bool:
            """A word or two of a skipped line also turn up in other paragraphs."""
            if (
                length > 2
                or abs(place - expected) <= NEAREST
                or len(self.cells[self.tokens[place].owner].text) < PARAGRAPH
            ):
                return False
            return not self.tokens[place].is_number if is_outside(place) is None else bool(is_outside(place))

        likely = (place for place in free if not is_chance(place))
        return min(likely, key=lambda n: (bool(is_outside(n)), abs(n - expected)), default=len(self.tokens))

    def _pair_respaced(self) -> None:
        """Pair what differs only in its spaces: "[1,2]" and "[1, 2]", or "data set" and "dataset"."""
        places: defaultdict[str, list[range]] = defaultdict(list)
        texts = [cell.text for cell in self.cells]
        for key, span in _joined(self.tokens, self.used, texts):
            places[key].append(span)
        whole = [token._replace(owner=0) for token in self.layer.tokens]
        for key, span in _joined(whole, set(self.pairs), [self.layer.text]):
            while places[key] and not any(token in self.pairs for token in span):
                found = places[key].pop()
                is_respaced = self.tokens[found[0]].key != whole[span[0]].key  # or it was weighed already
                if is_respaced and self.used.isdisjoint(found):
                    self.pairs |= dict.fromkeys(span, found[0])
                    self.used.update(found)

    def _pair_in_formulas(self) -> None:
        """Pair numbers that inline LaTeX spreads out, as in 1{,}000 or 2. 5."""
        free: defaultdict[int, list[int]] = defaultdict(list)
        for place, token in enumerate(self.tokens):
            free[token.owner] += [place] * (place not in self.used)
        places: defaultdict[str, list[list[int]]] = defaultdict(list)
        for owner, cell in enumerate(self.cells):
            for found in INLINE_MATH.finditer(cell.text):
                if inside := [n for n in free[owner] if found.start() < self.tokens[n].start < found.end()]:
                    for token in tokens_in(re.sub(r"(?<=[\d.,])[ {}]+(?=[\d.,])|\\[,;]", "", found[0])):
                        places[token.key].append(inside)
        for number, token in enumerate(self.layer.tokens):
            if number not in self.pairs and token.is_number and places.get(token.key):
                inside = places[token.key].pop(0)
                self.pairs[number] = inside[0]
                self.used.update(inside)

    def misreading_of(self, token: int) -> int | None:
        """Find a number of the answer that stands in this one's place, and looks like it."""
        for side in (-1, 1):
            place = self.pairs.get(token + side, -2) - side
            is_free = 0 <= place < len(self.tokens) and place not in self.used
            if (
                is_free
                and self.tokens[place].is_number
                and self.tokens[place].resembles(self.layer.tokens[token])
            ):
                return place
        return None


def _cells(block: Block, number: int) -> Iterator[Cell]:
    if block.type != "table":
        yield Cell(block.text, number)
        return
    for y, row in enumerate(Table.read(block.text).rows):
        yield from (Cell(text, number, (y, x)) for x, text in enumerate(row))


def _joined(tokens: list[Token], taken: set[int], texts: list[str]) -> Iterator[tuple[str, range]]:
    """Yield the keys that a few free tokens in a row could be. 3 and 187 are not 3187, but 9 0 2 is 902."""
    for first, token in enumerate(tokens):
        key, last, is_spelt = "", token, True
        for index in range(first, min(first + MOST_LETTERS, len(tokens))):
            each, text, count = tokens[index], texts[token.owner], index - first + 1
            between = text[last.end : each.start].strip() if key else ""
            is_spelt &= len(each.key) == 1 and not between
            if index in taken or each.owner != token.owner or each.is_number != token.is_number:
                break
            if not is_spelt and (
                count > MOST_PIECES or (key and each.is_number and between not in (".", ","))
            ):
                break
            key, last = key + (between if each.is_number else "") + each.key, each
            if not (is_spelt and each.is_number and count == 2):
                yield key, range(first, index + 1)
            if each.is_number and re.search(f"{MINUS} $", text[max(0, token.start - 2) : token.start]):
                yield f"-{key}", range(first, index + 1)

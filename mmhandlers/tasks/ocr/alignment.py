"""Pair each word and number of a page's text layer with one of the answer, in any order. Each counts once."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from mmhandlers.media.pdf.words import Word
from mmhandlers.tasks.ocr.blocks import Block
from mmhandlers.tasks.ocr.tables import Table

UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"  # a token a letter
)
LETTERS = rf"[^\W\d_{UNSPACED}]+"
TOKEN = re.compile(
    rf"(?:(?<![^\s(|:])[-\u2212\u2013](?=[$€£¥]?\d)[$€£¥]?)?\d+(?:[.,]\d+)*|[{UNSPACED}]|{LETTERS}(?:-\s?{LETTERS})*"
)
MARKUP = re.compile(
    r"<!--.{0,40}?-->|</?(?:t[dhr]|br|su[bp]|[biup]|div|span|img)\b[^<>]{0,200}>|&#?\w{2,6};|\\[a-zA-Z]{2,}"
)
RUNS = (6, 3, 2, 1)  # the longest are paired first, so that context tells equal numbers apart
NEAREST = 24  # places that are weighed for a run


class Token(NamedTuple):
    key: str
    start: int
    end: int
    owner: int  # a word of the layer, or a cell of the answer

    @property
    def is_number(self) -> bool:
        return self.key[-1].isdigit()


class Cell(NamedTuple):
    """A table's cell, or the whole of any other block."""

    text: str
    block: int
    place: tuple[int, int] | None = None


def key_of(token: str) -> str:
    if token[-1].isdecimal():
        return re.sub("[$€£¥]", "", re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", token)))
    plain = token if token.isascii() else unicodedata.normalize("NFKD", token)
    return "".join(letter for letter in plain.casefold() if letter.isalnum()) or token


def tokens_in(text: str, owner: int = 0) -> list[Token]:
    plain = MARKUP.sub(lambda found: " " * len(found[0]), text)
    return [Token(key_of(found[0]), *found.span(), owner) for found in TOKEN.finditer(plain)]


class Layer:
    def __init__(self, words: list[Word]) -> None:
        self.words = words
        pieces = [word.text + ("" if word.is_broken and word.text[-1].isalpha() else " ") for word in words]
        self.text = "".join(pieces)
        self.starts = [0, *accumulate(map(len, pieces))]
        self.tokens = [
            Token(key_of(found[0]), *found.span(), bisect_right(self.starts, found.start()) - 1)
            for found in TOKEN.finditer(self.text)
        ]

    def word(self, token: int) -> Word:
        return self.words[self.tokens[token].owner]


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

        def distance(place: int) -> tuple[bool, int]:
            box = self.blocks[self.cells[self.tokens[place].owner].block].box
            return bool(box and not self.layer.word(token).box.share_in(box)), abs(place - expected)

        return min(free, key=distance, default=len(self.tokens))

    def _pair_respaced(self) -> None:
        """Pair what differs only in its spaces: "[1,2]" and "[1, 2]", or "data set" and "dataset"."""
        places: defaultdict[str, list[range]] = defaultdict(list)
        texts = [cell.text for cell in self.cells]
        for key, span in _joined(self.tokens, self.used, texts):
            places[key].append(span)
        whole = [token._replace(owner=0) for token in self.layer.tokens]
        for key, span in _joined(whole, set(self.pairs), [self.layer.text]):
            while places[key] and not any(token in self.pairs for token in span):
                if self.used.isdisjoint(found := places[key].pop()):
                    self.pairs |= dict.fromkeys(span, found[0])
                    self.used.update(found)


def _cells(block: Block, number: int) -> Iterator[Cell]:
    if block.type != "table":
        yield Cell(block.text, number)
        return
    for y, row in enumerate(Table.read(block.text).rows):
        yield from (Cell(text, number, (y, x)) for x, text in enumerate(row))


def _joined(tokens: list[Token], taken: set[int], texts: list[str]) -> Iterator[tuple[str, range]]:
    """Yield up to three free tokens in a row as one key. Numbers never close up: 3 and 187 are not 3187."""
    for first, token in enumerate(tokens):
        key, last = "", token
        for index in range(first, min(first + 3, len(tokens))):
            each = tokens[index]
            between = texts[token.owner][last.end : each.start].strip() if key else ""
            if index in taken or each.owner != token.owner or each.is_number != token.is_number:
                break
            if key and each.is_number and between not in (".", ","):
                break
            key, last = key + (between if each.is_number else "") + each.key, each
            yield key, range(first, index + 1)

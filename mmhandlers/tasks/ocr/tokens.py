"""The words and numbers of a text, in a form that ignores case, accents, hyphens and markup."""

import re
import unicodedata
from bisect import bisect_right
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

from mmhandlers.media.pdf.words import Word

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"  # a token each
LETTERS = rf"[^\W\d_{UNSPACED}\u02c6-\u02cf]+"  # but the accents that TeX sets apart
MINUS = "[-\u2212\u2013]"
NUMBER = rf"(?:(?<![^\W_{UNSPACED}])(?<!-){MINUS}[\\$€£¥]{{0,2}})?(?:(?<![\w.)\]])\.)?\d+(?:[.,]\d+)*"
TOKEN = re.compile(rf"{NUMBER}|[{UNSPACED}]|{LETTERS}(?:-\s?{LETTERS})*")
MARKUP = re.compile(
    r"<!--.{0,40}?-->|</?(?:t(?:[dhr]|able|head|body)|br|su[bp]|[biup]|div|span|img)\b[^<>]{0,200}>"
    r"|&#?\w{2,6};|\\[a-zA-Z]{2,}"
)
ALIKE = 0.5


class Token(NamedTuple):
    key: str
    start: int
    end: int
    owner: int  # a word of the layer, or a cell of the answer

    @property
    def is_number(self) -> bool:
        return self.key[-1].isdigit()

    def resembles(self, other: "Token") -> bool:
        """Say whether one could be a misreading of the other."""
        return (
            self.is_number == other.is_number and SequenceMatcher(None, self.key, other.key).ratio() >= ALIKE
        )


def tokens_in(text: str, owner: int = 0) -> list[Token]:
    plain = MARKUP.sub(lambda found: " " * len(found[0]), text)
    return [Token(_key(found[0]), *found.span(), owner) for found in TOKEN.finditer(plain)]


def _key(token: str) -> str:
    if token[-1].isdecimal():
        return re.sub(r"[\\$€£¥]", "", re.sub(MINUS, "-", unicodedata.normalize("NFKC", token)))
    plain = token if token.isascii() else unicodedata.normalize("NFKD", token)
    return "".join(letter for letter in plain.casefold() if letter.isalnum()) or token


class Layer:
    """A page's text layer as one text, whose tokens lead back to their words."""

    def __init__(self, words: list[Word]) -> None:
        self.words = words
        pieces = [word.text + ("" if word.is_broken else " ") for word in words]
        self.text = "".join(pieces)
        starts = list(accumulate(map(len, pieces)))
        self.tokens = [
            token._replace(owner=bisect_right(starts, token.start)) for token in tokens_in(self.text)
        ]

    def word(self, token: int) -> Word:
        return self.words[self.tokens[token].owner]

    def quote(self, first: int, last: int) -> str:
        return self.text[self.tokens[first].start : self.tokens[last].end]

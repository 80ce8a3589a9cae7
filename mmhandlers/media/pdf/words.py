"""The words of a page's text layer that a person can see, and where they stand."""

import ctypes
import math
import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import raw

from mmhandlers.media.boxes import WHOLE, Box
from mmhandlers.media.notes import LEGIBLE_PIXELS
from mmhandlers.media.pdf.visibility import drawn_in_colours, recolour, shows

MOST_CHARACTERS = 50_000
MOST_UNREADABLE = 0.03  # of the words, in a layer that is sound
SMALLEST_TYPE = LEGIBLE_PIXELS + 2
SHADOW_PIXELS = 16
PHRASE_GAP = 1.1  # times the size of the type; a wider gap parts two cells or columns
SMALLER = 0.82  # the size of a superscript, at most
LINE_END_HYPHENS = "\x02\ufffe"  # PDFium's marks for one
MATH_FONT = re.compile(rb"CM(MI|SY|EX)|MS[AB]M|MT(MI|SY|EX)|Math|EUFM|rsfs", re.IGNORECASE)
NOTE_MARK = re.compile(r"(?!\d+[.,]\d\d\b)\W?\w{1,2}([,\u2013-]\w{1,2})*\W?")  # and no amount


class Word(NamedTuple):
    text: str
    box: Box
    phrase: int  # shared by the words that stand side by side, as in one cell or one line of a column
    is_minor: bool = False  # a symbol, a superscript or a script that the layer may hold in another order
    is_broken: bool = False  # by a hyphen at the end of a line
    turn: int = 0  # clockwise, to bring it upright


@dataclass(frozen=True)
class _Run:
    colour: int
    size: float
    turn: int
    is_math: bool


@dataclass
class _Letters:
    text: str = ""
    boxes: list[Box] = field(default_factory=list)  # in the page's units
    runs: list[_Run] = field(default_factory=list)
    is_unreadable: bool = False
    is_attached: bool = False  # to the word before, with no space


def visible_words(text: pdfium.PdfTextPage, drawn: np.ndarray, scale: float) -> tuple[Word, ...]:
    """List them with boxes in fractions of `drawn`; none if the layer is not sound. This changes the page."""
    if not 0 < text.count_chars() <= MOST_CHARACTERS:
        return ()
    height, width = drawn.shape[:2]
    place = _Placing(text.page, width, height)
    found = list(_split(text, place))
    if not found:
        return ()
    colours, seen = drawn_in_colours(text.page, scale), []
    for word in found:
        letters, first = [place.box(box) for box in word.boxes], word.runs[0]
        own = {run.colour for run in word.runs}
        if first.size * scale >= SMALLEST_TYPE and shows(letters, own, first.turn % 180 == 0, colours, drawn):
            seen.append((word, Box.around(letters)))
    sound = [(each, box) for each, box in _once(seen) if not each.is_unreadable]
    if sum(len(each.text) > 1 for each, _ in seen if each.is_unreadable) > MOST_UNREADABLE * len(seen):
        return ()
    words = list(_in_phrases(sound, scale))
    return tuple(
        word._replace(
            text=word.text + _hyphen(word, after), box=word.box.scaled(1 / width, 1 / height).clipped(WHOLE)
        )
        for word, after in pairwise(words + words[-1:])
    )


def _hyphen(word: Word, after: Word) -> str:
    """Keep a hyphen at the end of a line unless it stands between small letters: COVID-19 has its own."""
    return "-" if word.is_broken and not (word.text[-1].islower() and after.text[0].islower()) else ""


class _Placing:
    """From the page's units to its pixels, through its crop box and its /Rotate."""

    def __init__(self, page: pdfium.PdfPage, width: int, height: int) -> None:
        convert = pdfium.PdfPosConv(page, (0, 0, width, height, 0))
        origin, right, below = (np.array(convert.to_page(*at)) for at in ((0, 0), (width, 0), (0, height)))
        self.origin = origin.tolist()
        self.rows = np.linalg.inv(np.array([(right - origin) / width, (below - origin) / height]).T).tolist()

    def step(self, x: float, y: float) -> tuple[float, float]:
        (a, b), (c, d) = self.rows
        return a * x + b * y, c * x + d * y

    def box(self, box: Box) -> Box:
        x, y = self.origin
        (x1, y1), (x2, y2) = self.step(box.left - x, box.top - y), self.step(box.right - x, box.bottom - y)
        return Box(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))


def _split(text: pdfium.PdfTextPage, place: _Placing) -> Iterator[_Letters]:
    """Cut the painted text at spaces, and where a digit is raised or lowered."""
    runs: dict[int, _Run | None] = {}
    word = _Letters()
    for index in range(text.count_chars()):
        letter = chr(min(raw.FPDFText_GetUnicode(text, index), 0x10FFFF))
        handle = None if letter.isspace() else raw.FPDFText_GetTextObject(text, index)
        address = ctypes.addressof(handle.contents) if handle else 0
        if address not in runs:
            runs[address] = _describe(text, index, handle, len(runs), place) if handle else None
        run = runs[address]
        box = Box(*text.get_charbox(index)) if run else WHOLE
        if word.text and not (run and _goes_on(word, letter, box, run)):
            yield word
            word = _Letters(is_attached=run is not None)
        if run:
            word.text += letter
            word.boxes.append(box)
            word.runs.append(run)
            word.is_unreadable |= _is_unreadable(letter) or raw.FPDFText_HasUnicodeMapError(text, index) == 1
    if word.text:
        yield word


def _goes_on(word: _Letters, letter: str, box: Box, run: _Run) -> bool:
    last = word.runs[-1]
    if (
        word.text[-1] in LINE_END_HYPHENS
        or not box.grown(run.size, run.size).clipped(word.boxes[-1].grown(0.1, 0.1)).area
    ):
        return False
    is_resized = min(run.size, last.size) < SMALLER * max(run.size, last.size)
    return not (is_resized and (letter.isdigit() or word.text[-1].isdigit()))


def _is_unreadable(letter: str) -> bool:
    is_code = letter == "\ufffd" or unicodedata.category(letter) in ("Cc", "Co", "Cn", "Cs")
    return is_code and letter not in LINE_END_HYPHENS


def _describe(text: pdfium.PdfTextPage, index: int, run: Any, number: int, place: _Placing) -> _Run | None:
    if (colour := recolour(run, number)) is None:
        return None
    matrix, name = raw.FS_MATRIX(), ctypes.create_string_buffer(128)
    raw.FPDFText_GetMatrix(text, index, matrix)
    raw.FPDFFont_GetBaseFontName(raw.FPDFTextObj_GetFont(run), name, len(name))
    left, bottom, right, top = text.get_charbox(index)
    stated = abs(raw.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d)
    across, down = place.step(matrix.a, matrix.b)
    turn = round(math.degrees(math.atan2(-down, across)) / 90) % 4 * 90
    return _Run(
        colour, max(stated, min(right - left, top - bottom)), turn, bool(MATH_FONT.search(name.value))
    )


def _once(found: list[tuple[_Letters, Box]]) -> Iterator[tuple[_Letters, Box]]:
    """Leave out a word that is drawn over its own shadow."""
    places: defaultdict[tuple[str, int], list[Box]] = defaultdict(list)
    for word, box in found:
        row = int(box.top) // SHADOW_PIXELS
        near = (other for step in (-1, 0, 1) for other in places[word.text, row + step])
        if not any(box.share_in(other) > 0.6 for other in near):
            places[word.text, row].append(box)
            yield word, box


def _in_phrases(found: list[tuple[_Letters, Box]], scale: float) -> Iterator[Word]:
    numbers = [0]
    for (last, before), (word, box) in pairwise(found):
        size, turn = max(last.runs[-1].size, word.runs[0].size) * scale, word.runs[0].turn
        reach = (PHRASE_GAP * size, size / 8)[:: 1 if turn % 180 == 0 else -1]
        is_beside = turn == last.runs[0].turn and box.grown(*reach).clipped(before.grown(1, 1)).area
        numbers.append(numbers[-1] + (not is_beside))
    for number, members in groupby(zip(numbers, found, strict=False), lambda pair: pair[0]):
        phrase = [pair for _, pair in members]
        usual = statistics.median_high(run.size for word, _ in phrase for run in word.runs)
        for word, box in phrase:
            is_minor = any(run.is_math for run in word.runs) or _runs_leftwards(word.text)
            is_mark = word.is_attached or NOTE_MARK.fullmatch(word.text)
            is_minor |= bool(is_mark) and word.runs[0].size < SMALLER * usual
            is_broken = word.text[-1] in LINE_END_HYPHENS + "\xad"
            written = re.sub(f"[{LINE_END_HYPHENS}\xad]", "", word.text)
            if written:
                yield Word(written, box, number, is_minor, is_broken, word.runs[0].turn)


def _runs_leftwards(text: str) -> bool:
    return not text.isascii() and any(unicodedata.bidirectional(each) in ("R", "AL", "AN") for each in text)


def turn_of(words: tuple[Word, ...]) -> int:
    """The clockwise turn that brings most of the letters upright."""
    letters = Counter({0: 0})
    for word in words:
        letters[word.turn] += len(word.text)
    return letters.most_common(1)[0][0]

"""What the pixels of a page tell without a model: whether it is blank, and where its lines of text lie."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from mmhandlers.media.boxes import Box

MOST_PIXELS = 4_200_000  # an A4 page at 200 dpi; what is larger is reduced
PAPER, SMALLEST_PAGE = 205, 32  # a darker or smaller picture is never called blank
FAINT, CLEAR = 24, 40  # levels of contrast with the paper around
MOST_SPECKS = {FAINT: 24, CLEAR: 10}  # pixels of such contrast; a lone "1" has some forty
LOWEST_LINE, FEWEST_STROKES = 5, 5


class Line(NamedTuple):
    """A piece of a line of text, at most a sixth of the page wide."""

    box: Box
    strokes: int
    lean: float  # from -1 to 1: strokes above its core, less those below. Latin letters reach up more often.


def reduced(image: Image.Image) -> Image.Image:
    factor = math.ceil(math.sqrt(image.width * image.height / MOST_PIXELS))
    return image.reduce(factor) if factor > 1 else image


def is_blank(image: Image.Image) -> bool:
    """Say whether it is paper with nothing on it but specks, or a faint trace of its other side."""
    if min(image.size) < SMALLEST_PAGE:
        return False
    for channel in image.split():
        pixels, paper = _with_paper(channel)
        for contrast, most in MOST_SPECKS.items():
            marks = np.abs(pixels - paper) > contrast
            if np.count_nonzero(marks[1:] & marks[:-1]) > most:
                return False
    return bool(np.asarray(image.reduce(16).convert("L")).mean() > PAPER)


def ink_of(image: Image.Image) -> np.ndarray:
    """Mark what is darker than light paper, or lighter than dark."""
    pixels, paper = _with_paper(image.convert("L"))
    return np.where(paper > 110, paper - pixels, pixels - paper) > CLEAR


def _with_paper(grey: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    paper = grey.reduce(16).filter(ImageFilter.MedianFilter(5)).resize(grey.size, Image.Resampling.NEAREST)
    return np.asarray(grey).astype(np.int16), np.asarray(paper)


def lines_in(ink: np.ndarray) -> list[Line]:
    """Find lines that run across. Each strip of the page is taken alone, so columns and skew do no harm."""
    width = max(160, min(ink.shape) // 6)
    return [line for left in range(0, ink.shape[1], width) for line in _lines_of_strip(ink, left, width)]


def _lines_of_strip(ink: np.ndarray, left: int, width: int) -> Iterator[Line]:
    strip = ink[:, left : left + width]
    strokes = np.count_nonzero(strip[:, 1:] & ~strip[:, :-1], axis=1)
    rules = sliding_window_view(np.pad(strokes, width // 4, "edge"), width // 4 * 2 + 1).min(axis=1)
    strokes = strokes - rules
    for top, bottom in _runs(strokes >= 2):
        height, rows = bottom - top, strokes[top:bottom]
        if not LOWEST_LINE <= height <= width / 2.5 or rows.max() < FEWEST_STROKES:
            continue
        letters = _runs(np.any(strip[top:bottom], axis=0))
        gaps = letters[1:, 0] - letters[:-1, 1]
        inked = int((letters[:, 1] - letters[:, 0]).sum())
        if inked < 1.5 * height or (len(gaps) and np.median(gaps) > 0.45 * height):
            continue
        core = np.flatnonzero(rows >= 0.55 * rows.max())
        above, below = int(rows[: core[0]].sum()), int(rows[core[-1] + 1 :].sum())
        box = Box(left + int(letters[0, 0]), int(top), left + int(letters[-1, 1]), int(bottom))
        yield Line(box, int(rows.max()), (above - below) / (above + below + int(rows.max())))


def _runs(marked: np.ndarray) -> np.ndarray:
    """The start and the end of each run of true values."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)

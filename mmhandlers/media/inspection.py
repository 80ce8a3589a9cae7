"""Look at a page before a model does: its text layer, its lines of ink, and whether it is blank."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL import Image

from mmhandlers.media import ink
from mmhandlers.media.allowance import until_shrunk
from mmhandlers.media.notes import Notes, notes_of
from mmhandlers.media.parts import Picture, keep_open, naming
from mmhandlers.media.pdf import MAX_PIXELS
from mmhandlers.media.pdf.words import Word


@dataclass(frozen=True)
class Inspection:
    """It holds no pixels. Boxes are in fractions of the page."""

    picture: Picture  # the same page, whose rendering is kept for a moment
    source: Picture  # to cut crops from: the same, but of bounded size
    size: tuple[int, int]
    notes: Notes
    is_blank: bool
    is_spotless: bool  # of one colour
    words: tuple[Word, ...]
    lines: dict[int, list[ink.Line]]  # after a clockwise turn of 0 and of 90


def inspect(picture: Picture) -> Inspection:
    is_huge = (picture.pixels or 0) > MAX_PIXELS
    with naming(picture.field), until_shrunk():
        if picture.render_with_words:
            image, words = picture.render_with_words()
        else:
            image, words = picture.render(MAX_PIXELS if is_huge else None), ()
        notes, small = notes_of(image), ink.reduced(image)
        scale = math.sqrt((picture.pixels or 0) / (image.width * image.height)) if is_huge else 1
        size = round(image.width * scale), round(image.height * scale)
        if is_huge or image.width * image.height > MAX_PIXELS:
            identity = picture.identity and (picture.identity, "bounded")
            source = replace(picture, render=partial(_bounded, picture), identity=identity, pixels=MAX_PIXELS)
        else:
            picture = source = keep_open(picture, image)
        del image
        is_blank, marks = not words and ink.is_blank(small), ink.ink_of(small)
        is_spotless = is_blank and all(low == high for low, high in small.getextrema())  # type: ignore[misc]
        lines = {0: _lines(marks), 90: _lines(np.ascontiguousarray(np.rot90(marks, -1)))}
    return Inspection(picture, source, size, notes, is_blank, is_spotless, words, lines)


def _bounded(picture: Picture, _: int | None) -> Image.Image:
    image = picture.render(MAX_PIXELS)
    return image.reduce(math.ceil(math.sqrt(image.width * image.height / MAX_PIXELS)))


def _lines(marks: np.ndarray) -> list[ink.Line]:
    height, width = marks.shape
    return [line._replace(box=line.box.scaled(1 / width, 1 / height)) for line in ink.lines_in(marks)]

"""Draw one page of a PDF as a viewer would, and say what stood in the way."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from mmhandlers.media.budget import Budget
from mmhandlers.media.notes import LEGIBLE_PIXELS, Notes
from mmhandlers.media.pdf import contents
from mmhandlers.media.pdf.file import PdfFile, Survey, opened, user_unit
from mmhandlers.media.pdf.fonts import further_fonts, lacking_fonts
from mmhandlers.media.pdf.words import Word, visible_words
from mmhandlers.media.viewing import not_corrected

POINTS_PER_INCH = 72
FIRST_MAX_SIDE = 3500  # the cap that the first indexes were made with
MAX_PIXELS = FIRST_MAX_SIDE**2
MAX_SIDE = 32_000

LOST_TEXT = "has text in a font that the PDF does not embed ({}), and some or all of that text was not drawn"
GET_THE_FONT = ". Export the PDF with its fonts embedded, or put such a font in MMHANDLERS_FONT_DIR."


@dataclass(frozen=True)
class Page:
    """All that one visit to a page brings back."""

    size: tuple[int, int]
    layout: str  # Pillow's name for the order of a pixel's bytes
    rows: np.ndarray
    lacking: dict[str, int]  # letters that were lost, by font
    notes: Notes
    words: tuple[Word, ...] = ()  # only if they were asked for

    def image(self) -> Image.Image:
        image = Image.frombytes("RGB", self.size, self.rows.data, "raw", self.layout, self.rows.shape[1])
        return self.notes.on(image)


def read_page(
    file: PdfFile,
    survey: Survey,
    budget: Budget,
    number: int,
    max_pixels: int | None,
    with_words: bool = False,
) -> Page:
    """Draw a page. Only one that loses text gets further fonts, so that they change no other page."""
    page = _visit(file, survey, budget, number - 1, max_pixels, with_words)
    if not page.lacking:
        return page
    with further_fonts(budget.settings.font_dir):
        better = _visit(file, survey, budget, number - 1, max_pixels, with_words)
    can_mend = sum(better.lacking.values()) < sum(page.lacking.values())
    if can_mend and file.as_viewed:
        page = better
    if not page.lacking:
        return page
    cause = LOST_TEXT.format(", ".join(sorted(page.lacking)[:3]))
    warning = not_corrected(cause) if can_mend and not file.as_viewed else cause + GET_THE_FONT
    return replace(page, notes=replace(page.notes, warnings=(*page.notes.warnings, warning)))


def _visit(
    file: PdfFile, survey: Survey, budget: Budget, index: int, max_pixels: int | None, with_words: bool
) -> Page:
    # Opened anew for each page, because an open document keeps the fonts and images of all it has drawn.
    with opened(file) as document:
        unit = user_unit(document, index) if survey.has_units else 1
        document.init_forms()  # or filled-in fields stay empty
        with closing(document[index]) as page:
            width, height = page.get_size()
            wanted = budget.settings.pdf_dpi / POINTS_PER_INCH
            viewed = _scale(width, height, wanted * unit, MAX_SIDE, min(max_pixels or MAX_PIXELS, MAX_PIXELS))
            scale = viewed if file.as_viewed else _scale(width, height, wanted, FIRST_MAX_SIDE, max_pixels)
            budget.check_picture(math.ceil(width * scale), math.ceil(height * scale))
            for size in contents.image_sizes(page):
                budget.check_picture(*size)
            with closing(page.render(scale=scale)) as bitmap, contents.text_layer(page, index) as text:
                rows = np.frombuffer(bitmap.buffer, np.uint8).reshape(bitmap.height, bitmap.stride)
                notes = _notes(contents.type_size(page, text, unit), scale, viewed)
                lacking = lacking_fonts(text)
                words = visible_words(text, bitmap.to_numpy(), scale) if with_words else ()
                return Page((bitmap.width, bitmap.height), bitmap.mode, rows, lacking, notes, words)


def _notes(type_size: float | None, scale: float, viewed: float) -> Notes:
    if type_size and type_size * scale < LEGIBLE_PIXELS <= type_size * viewed:
        return Notes((not_corrected("was drawn too small for its text to be read"),))
    return Notes(type_pixels=type_size and type_size * scale)


def _scale(width: float, height: float, wanted: float, max_side: int, max_pixels: int | None) -> float:
    """Pixels per unit of the page. The renderer rounds each side up."""
    scale = min(wanted, max_side / max(width, height))
    if max_pixels:
        scale = min(scale, math.sqrt(max_pixels / (width * height)))
    scale *= 1 - 1e-9  # so that 1700.0000001 does not become 1701
    while max_pixels and math.ceil(width * scale) * math.ceil(height * scale) > max_pixels:
        scale *= 0.9995
    return scale

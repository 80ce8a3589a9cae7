"""Draw one page of a PDF."""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pypdfium2 as pdfium
from PIL import Image

from mmhandlers.media.budget import Budget
from mmhandlers.media.notes import Notes
from mmhandlers.media.pdf.file import PdfFile, Survey, opened, user_unit

POINTS_PER_INCH = 72
FIRST_MAX_SIDE = 3500  # the cap that the first indexes were made with
MAX_PIXELS = FIRST_MAX_SIDE**2
MAX_SIDE = 32_000


@dataclass(frozen=True)
class Page:
    """All that one visit to a page brings back."""

    size: tuple[int, int]
    layout: str  # Pillow's name for the order of a pixel's bytes
    rows: np.ndarray
    notes: Notes

    def image(self) -> Image.Image:
        return self.notes.on(
            Image.frombytes("RGB", self.size, self.rows.data, "raw", self.layout, self.rows.shape[1])
        )


def read_page(file: PdfFile, survey: Survey, budget: Budget, number: int, max_pixels: int | None) -> Page:
    # Opened anew for each page, because an open document keeps the fonts and images of all it has drawn.
    with opened(file) as document:
        unit = user_unit(document, number - 1) if survey.has_units else 1
        document.init_forms()  # or filled-in fields stay empty
        with closing(document[number - 1]) as page:
            width, height = page.get_size()
            wanted = budget.settings.pdf_dpi / POINTS_PER_INCH
            if file.as_viewed:
                scale = _scale(
                    width, height, wanted * unit, MAX_SIDE, min(max_pixels or MAX_PIXELS, MAX_PIXELS)
                )
            else:
                scale = _scale(width, height, wanted, FIRST_MAX_SIDE, max_pixels)
            budget.check_picture(math.ceil(width * scale), math.ceil(height * scale))
            for picture in page.get_objects(filter=[pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
                budget.check_picture(*picture.get_px_size())
            with closing(page.render(scale=scale)) as bitmap:
                rows = np.frombuffer(bitmap.buffer, np.uint8).reshape(bitmap.height, bitmap.stride)
                return Page((bitmap.width, bitmap.height), bitmap.mode, rows, Notes())


def _scale(width: float, height: float, wanted: float, max_side: int, max_pixels: int | None) -> float:
    """Pixels per unit of the page. The renderer rounds each side up."""
    scale = min(wanted, max_side / max(width, height))
    if max_pixels:
        scale = min(scale, math.sqrt(max_pixels / (width * height)))
    scale *= 1 - 1e-9  # so that 1700.0000001 does not become 1701
    while max_pixels and math.ceil(width * scale) * math.ceil(height * scale) > max_pixels:
        scale *= 0.9995
    return scale

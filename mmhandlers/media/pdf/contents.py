"""What a page holds besides its pixels: its images, and the size of its text."""

import ctypes
import math
import statistics
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from mmhandlers.media.notes import USUAL_TYPE, USUAL_WIDTH

DEEPEST_FORM = 15
SAMPLED_LETTERS = 48
SMALLEST_TYPE = 4  # points; what is smaller is not there to be read
LETTERS_TO_A_SIZE = 2  # side by side, about
WRITTEN_ON = (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT)


def image_sizes(page: pdfium.PdfPage) -> Iterator[tuple[int, int]]:
    handle = page.raw
    return _image_sizes(
        (raw.FPDFPage_GetObject(handle, n) for n in range(raw.FPDFPage_CountObjects(handle))), 0
    )


def _image_sizes(parts: Iterator[Any], depth: int) -> Iterator[tuple[int, int]]:
    for part in parts:
        kind = raw.FPDFPageObj_GetType(part)
        if kind == raw.FPDF_PAGEOBJ_IMAGE:
            width, height = ctypes.c_uint(), ctypes.c_uint()
            raw.FPDFImageObj_GetImagePixelSize(part, width, height)
            yield width.value, height.value
        elif kind == raw.FPDF_PAGEOBJ_FORM and depth < DEEPEST_FORM:
            inner = [raw.FPDFFormObj_GetObject(part, n) for n in range(raw.FPDFFormObj_CountObjects(part))]
            yield from _image_sizes(iter(inner), depth + 1)


@contextmanager
def text_layer(page: pdfium.PdfPage, index: int) -> Iterator[pdfium.PdfTextPage]:
    """The page's text, with what was typed into its fields. This changes the page, so draw it first."""
    if _is_written_on(page) and raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
        with closing(page.pdf[index]) as flat, closing(flat.get_textpage()) as text:
            yield text
    else:
        with closing(page.get_textpage()) as text:
            yield text


def _is_written_on(page: pdfium.PdfPage) -> bool:
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if kind in WRITTEN_ON:
            return True
    return False


def type_size(page: pdfium.PdfPage, text: pdfium.PdfTextPage, unit: float) -> float | None:
    """Measure the page's usual text, in the page's units: a guess for a scan, and None for a blank page."""
    count = text.count_chars()
    sampled = range(0, count, max(1, count // SAMPLED_LETTERS))
    sizes = [_size(text, index) for index in sampled if raw.FPDFText_GetUnicode(text, index) > ord(" ")]
    if sizes:
        return max(statistics.median(sizes), SMALLEST_TYPE / unit)
    if raw.FPDFPage_CountObjects(page):  # scanners often make a page of one point for each pixel
        return USUAL_TYPE * max(1 / unit, min(page.get_size()) / USUAL_WIDTH)
    return None


def _size(text: pdfium.PdfTextPage, index: int) -> float:
    """The larger of two measures: a bitmap font states no true size, and a missing glyph has no box."""
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text, index, matrix)
    left, bottom, right, top = text.get_charbox(index)
    stated = raw.FPDFText_GetFontSize(text, index) * math.hypot(matrix.c, matrix.d)
    return max(stated, min(right - left, top - bottom) * LETTERS_TO_A_SIZE)

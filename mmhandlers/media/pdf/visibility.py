"""Tell which letters of a text layer a person can see.

The page is drawn again with each run of text in a colour of its own. A letter is visible if that colour comes
through in its box, and if those pixels stand out in the true drawing.
"""

import ctypes
import math
from contextlib import closing
from typing import Any

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import raw

from mmhandlers.media.boxes import Box

FAINTEST = 28  # levels of contrast
STANDING_OUT = 0.6  # of a word's pixels
FAINTEST_ALPHA = 128  # what is fainter is a watermark
LONGEST_STAND_IN = 10  # bytes of UTF-16, enough for a ligature's letters
COLOUR_STEP = 0x9E3779  # odd, so that no two runs share a colour


def recolour(run: Any, number: int) -> int | None:
    """Give a run its own colour. None if its text is not what is painted, as a scan's OCR is not."""
    if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE or _has_stand_in(run):
        return None
    channels = [ctypes.c_uint() for _ in range(4)]
    if raw.FPDFPageObj_GetFillColor(run, *channels) and channels[3].value < FAINTEST_ALPHA:
        raw.FPDFPageObj_SetIsActive(run, False)
        return None
    colour = (number + 1) * COLOUR_STEP % (1 << 24)
    for paint in (raw.FPDFPageObj_SetFillColor, raw.FPDFPageObj_SetStrokeColor):
        paint(run, *colour.to_bytes(3, "big"), 255)
    return colour


def _has_stand_in(run: Any) -> bool:
    """Say whether it has an /ActualText, which the layer gives in place of the letters that are drawn."""
    for number in range(raw.FPDFPageObj_CountMarks(run)):
        mark, length = raw.FPDFPageObj_GetMark(run, number), ctypes.c_ulong()
        raw.FPDFPageObjMark_GetParamStringValue(mark, b"ActualText", None, 0, length)
        if length.value > LONGEST_STAND_IN:
            return True
    return False


def drawn_in_colours(page: pdfium.PdfPage, scale: float) -> np.ndarray:
    for number in range(raw.FPDFPage_CountObjects(page)):
        part = raw.FPDFPage_GetObject(page, number)
        if raw.FPDFPageObj_GetType(part) == raw.FPDF_PAGEOBJ_PATH and raw.FPDFPageObj_HasTransparency(part):
            raw.FPDFPageObj_SetIsActive(part, False)  # a highlight would tint the colours
    options = {"no_smoothtext": True, "draw_annots": False, "may_draw_forms": False}
    with closing(page.render(scale=scale, force_bitmap_format=raw.FPDFBitmap_BGRx, **options)) as bitmap:
        return np.frombuffer(bitmap.buffer, "<u4").reshape(bitmap.height, -1) & 0xFFFFFF


def shows(
    letters: list[Box], own: set[int], is_upright: bool, colours: np.ndarray, drawn: np.ndarray
) -> bool:
    """Say whether every letter of a word can be seen. `own` are the colours of its runs."""
    box = Box.around(letters)
    top, left = max(0, int(box.top) - 1), max(0, int(box.left) - 1)
    area = np.s_[top : max(0, math.ceil(box.bottom) + 1), left : max(0, math.ceil(box.right) + 1)]
    strokes = np.logical_or.reduce([colours[area] == colour for colour in own])
    if not strokes.any() or strokes.all():
        return False
    pixels = drawn[area][..., :3]
    around = np.sort(pixels[~strokes][::3], axis=0, kind="stable")
    stands_out = np.abs(pixels[strokes].astype(np.int16) - around[len(around) // 2]).max(axis=1) >= FAINTEST
    if stands_out.mean() <= STANDING_OUT:
        return False
    inked = set((np.nonzero(strokes)[is_upright][stands_out] + (left if is_upright else top)).tolist())
    spans = ((each.left, each.right) if is_upright else (each.top, each.bottom) for each in letters)
    # A narrow letter may be drawn a pixel beside its box; a wide one's neighbour may reach into it.
    widened = ((first, last, -1 if last - first < 6 else (last - first) / 5) for first, last in spans)
    return all(
        not inked.isdisjoint(range(int(first + by), math.ceil(last - by))) for first, last, by in widened
    )

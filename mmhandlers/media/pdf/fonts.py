"""Find text that PDFium has no glyphs for, and lend it further fonts."""

import ctypes
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

# Where PDFium looks by itself, on Linux and macOS. Naming one folder makes it forget these.
USUAL_FOLDERS = ("/usr/share/fonts", "/usr/local/share/fonts", "/Library/Fonts", "/System/Library/Fonts")
# PDFium's own stand-ins have Western European letters only. It finds a CJK font by itself.
STAND_IN = b"DejaVu Sans Book"
ASCII_STEP = 8  # those letters are lost only where a whole font's are, so a sample tells
SYMBOLS_AT_MOST = 2  # a font with so few unknown codes is a list's bullets


def lacking_fonts(text: pdfium.PdfTextPage) -> dict[str, int]:
    """Count, for each font that is not embedded, the different letters that are drawn wrongly or lost."""
    handle, seen = text.raw, set[tuple[int, int]]()
    lost: defaultdict[str, list[bool]] = defaultdict(list)  # for each letter, whether it is known
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(handle, index)
        if 32 <= code < 127 and index % ASCII_STEP:
            continue
        run = raw.FPDFText_GetTextObject(handle, index)
        font = raw.FPDFTextObj_GetFont(run)
        if raw.FPDFFont_GetIsEmbedded(font) != 0 or not _is_painted(run):  # -1 for a break that PDFium added
            continue
        if (key := (ctypes.addressof(font.contents), code)) not in seen:
            seen.add(key)
            is_known = not raw.FPDFText_HasUnicodeMapError(handle, index)
            if not is_known or (_has_meaning(code) and not raw.FPDFFont_GetGlyphPath(font, code, 1)):
                lost[_name(font)].append(is_known)
    return {name: len(known) for name, known in lost.items() if any(known) or len(known) > SYMBOLS_AT_MOST}


@contextmanager
def further_fonts(folder: Path | None) -> Iterator[None]:
    """Start PDFium again, with the fonts in `folder` and a wider stand-in. No document may be open."""
    folders = [*([bytes(folder)] if folder else []), *(name.encode() for name in USUAL_FOLDERS), None]
    paths = (ctypes.c_char_p * len(folders))(*folders)
    _restart(ctypes.cast(paths, ctypes.POINTER(ctypes.POINTER(ctypes.c_char))))
    finder = raw.FPDF_GetDefaultSystemFontInfo()
    prototype = type(finder.contents.MapFont)
    usual = prototype(ctypes.cast(finder.contents.MapFont, ctypes.c_void_p).value)

    def map_font(this: Any, *wanted: Any) -> int | None:
        return usual(this, *wanted) or finder.contents.GetFont(this, STAND_IN)

    finder.contents.MapFont = callback = prototype(map_font)
    raw.FPDF_SetSystemFontInfo(finder)
    try:
        yield
    finally:
        _restart(None)
        raw.FPDF_FreeDefaultSystemFontInfo(finder)
        del callback  # PDFium has needed it until now


def _restart(paths: Any) -> None:
    raw.FPDF_DestroyLibrary()
    raw.FPDF_InitLibraryWithConfig(raw.FPDF_LIBRARY_CONFIG(version=2, m_pUserFontPaths=paths))


def _is_painted(run: Any) -> bool:
    """A scan's hidden text layer is not."""
    return raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE


def _has_meaning(code: int) -> bool:
    """Tell letters, digits and currency signs from spaces, which have no glyph, and from bullets."""
    return code < 0x110000 and unicodedata.category(chr(code)).startswith(("L", "N", "Sc"))


def _name(font: Any) -> str:
    name = ctypes.create_string_buffer(128)
    raw.FPDFFont_GetBaseFontName(font, name, len(name))
    return re.sub(rb"[^\w+-]", b"", name.value)[:40].decode() or "unnamed"

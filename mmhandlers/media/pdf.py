"""Count and render the pages of a PDF with PDFium."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pypdfium2 as pdfium
from PIL import Image

from mmhandlers.errors import MediaError
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as

POINTS_PER_INCH = 72
MAX_SIDE_PIXELS = 3500

# PDFium is not thread-safe, even across documents. Its objects are closed under the lock too,
# or the garbage collector would close them from any thread.
_lock = threading.Lock()


def count_pages(data: bytes, password: str | None, budget: Budget) -> int:
    # PDFium repairs a file that lacks its end, and shows the lost pages as blank.
    if data.rfind(b"endobj") > max(data.rfind(mark) for mark in (b"%%EOF", b"startxref", b"trailer")):
        raise MediaError(damaged("PDF"))
    with _opened(data, password, budget) as document:
        return len(document)


def render_page(
    data: bytes, password: str | None, budget: Budget, number: int, max_pixels: int | None
) -> Image.Image:
    # Opened anew for each page, because an open document keeps the fonts and images of all it has drawn.
    with _opened(data, password, budget) as document:
        document.init_forms()  # or filled-in fields stay empty
        with closing(document[number - 1]) as page:
            width, height = page.get_size()
            scale = _scale(width, height, budget.settings.pdf_dpi, max_pixels)
            budget.check_picture(math.ceil(width * scale), math.ceil(height * scale))
            for picture in page.get_objects(filter=[pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
                budget.check_picture(*picture.get_px_size())
            with closing(page.render(scale=scale)) as bitmap:
                return bitmap.to_pil().convert("RGB")


def _scale(width: float, height: float, dpi: int, max_pixels: int | None) -> float:
    """Pixels per point. The renderer rounds each side up."""
    scale = min(dpi / POINTS_PER_INCH, MAX_SIDE_PIXELS / max(width, height))
    if max_pixels:
        scale = min(scale, math.sqrt(max_pixels / (width * height)))
    scale *= 1 - 1e-9  # so that 1700.0000001 does not become 1701
    while max_pixels and math.ceil(width * scale) * math.ceil(height * scale) > max_pixels:
        scale *= 0.9995
    return scale


@contextmanager
def _opened(data: bytes, password: str | None, budget: Budget) -> Iterator[pdfium.PdfDocument]:
    while not _lock.acquire(timeout=min(max(budget.deadline - time.monotonic(), 0), 60)):
        budget.check_time()
    try:
        with failing_as(damaged("PDF")), closing(_load(data, password)) as document:
            yield document
    finally:
        _lock.release()


def _load(data: bytes, password: str | None) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(data, password=password)
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_SECURITY:
            raise MediaError("the PDF is encrypted in an unsupported way. Send a decrypted copy.") from None
        if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD:
            raise
    if password:
        raise MediaError("the PDF is encrypted, and 'password' does not open it. Check the password.")
    raise MediaError("the PDF is encrypted. Send its password as 'password'.")

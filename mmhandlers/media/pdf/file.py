"""Open a PDF, and find what holds for the whole of it."""

import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache

import pypdfium2 as pdfium

from mmhandlers.errors import MediaError
from mmhandlers.media.failures import damaged, failing_as

PAGE_OBJECT = re.compile(rb"/Type/Page/UserUnit ?([\d.]+|\d+ 0 R)(?=\s*[/>])")

XFA_FORM = (
    "is a dynamic XFA form, which only Adobe's viewer can draw. What was read is the page that other viewers "
    "show in its place, not the form. Print it to a new PDF from Adobe Reader."
)
PORTFOLIO = (
    "is a PDF portfolio. What was read is its cover page, not the {} that it holds. "
    "Extract them, and send each."
)


@dataclass(frozen=True)
class PdfFile:
    data: bytes
    password: str | None = None
    as_viewed: bool = True  # False draws it as for the first indexes, and warns where that matters


@dataclass(frozen=True)
class Survey:
    pages: int
    has_units: bool  # whether a page may have a /UserUnit
    warnings: tuple[str, ...]  # each reads on from the name of a field


def survey(file: PdfFile) -> Survey:
    data = file.data
    # PDFium repairs a file that lacks its end, and shows the lost pages as blank.
    if data.rfind(b"endobj") > max(data.rfind(mark) for mark in (b"%%EOF", b"startxref", b"trailer")):
        raise MediaError(damaged("PDF"))
    unsupported = _unsupported()
    unsupported.clear()
    with opened(file) as document:
        warnings = [XFA_FORM] if document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL else []
        if pdfium.raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in unsupported:
            count = document.count_attachments()
            warnings.append(PORTFOLIO.format(f"{count} files" if count > 1 else "files"))
        has_units = b"/UserUnit" in data or (b"/ObjStm" in data and b"/UserUnit" in _written(document))
        return Survey(len(document), has_units, tuple(warnings))


def user_unit(document: pdfium.PdfDocument, index: int) -> float:
    """The points in a page's unit. PDFium ignores it, but writes it out plainly in a copy of the page."""
    with closing(pdfium.PdfDocument.new()) as copy:
        copy.import_pages(document, [index])
        written = _written(copy)
    found = PAGE_OBJECT.search(written)
    if found and found[1].endswith(b"R"):
        found = re.search(rb"\n%s 0 obj\s*([\d.]+)\s*endobj" % found[1].split()[0], written)
    return (float(found[1]) if found else 0) or 1


@contextmanager
def opened(file: PdfFile) -> Iterator[pdfium.PdfDocument]:
    with failing_as(damaged("PDF")), closing(_load(file)) as document:
        yield document


def _load(file: PdfFile) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(file.data, password=file.password)
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_SECURITY:
            raise MediaError("the PDF is encrypted in an unsupported way. Send a decrypted copy.") from None
        if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD:
            raise
    if file.password:
        raise MediaError("the PDF is encrypted, and 'password' does not open it. Check the password.")
    raise MediaError("the PDF is encrypted. Send its password as 'password'.")


def _written(document: pdfium.PdfDocument) -> bytes:
    """The document with none of its objects packed or encrypted."""
    document.save(output := io.BytesIO(), flags=pdfium.raw.FPDF_REMOVE_SECURITY)
    return output.getvalue()


@cache
def _unsupported() -> set[int]:
    """The set to which PDFium adds each feature that it meets and cannot show."""
    met: set[int] = set()
    handler = pdfium.PdfUnspHandler()
    handler.handlers["met"] = met.add
    handler.setup(add_default=False)
    return met

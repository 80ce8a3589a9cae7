"""Read PDFs with PDFium. `survey` and `read_page` are for a worker process: PDFium can abort, and hang."""

from mmhandlers.media.pdf.file import PdfFile, Survey, survey
from mmhandlers.media.pdf.page import MAX_PIXELS, Page, read_page

__all__ = ["MAX_PIXELS", "Page", "PdfFile", "Survey", "read_page", "survey"]

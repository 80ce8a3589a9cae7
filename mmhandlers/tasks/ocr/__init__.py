"""ocr: an image or a document as Markdown, page by page, or its fields as JSON."""

from mmhandlers.tasks.ocr.task import OcrTask

__all__ = ["OcrTask"]

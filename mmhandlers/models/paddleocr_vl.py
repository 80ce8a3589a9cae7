"""PaddleOCR-VL."""

from mmhandlers.models.family import Family
from mmhandlers.processing.reading import Reader, otsl_to_markdown
from mmhandlers.processing.sizing import GridSizer


class PaddleOcrVL(Family):
    name = "PaddleOCR-VL"
    model_types = ("paddleocr_vl",)
    task = "ocr"
    float16 = "untried"
    sizer = GridSizer
    max_pixels = 1280 * 28 * 28
    reader = Reader("OCR:", "Table Recognition:", "Formula Recognition:", to_markdown=otsl_to_markdown)
    has_fast_path = True

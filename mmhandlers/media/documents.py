"""Every still picture as a document of pages: a photo has one, a PDF or a TIFF may have many."""

import math
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from PIL import Image

from mmhandlers.errors import MediaError
from mmhandlers.media import pdf, workers
from mmhandlers.media.allowance import decoding
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as
from mmhandlers.media.images import BYTES_PER_PIXEL, Header, is_animated, read_headers, read_image
from mmhandlers.media.notes import LEGIBLE_PIXELS, USUAL_TYPE, USUAL_WIDTH, Notes, notes_of
from mmhandlers.media.pdf.words import Word
from mmhandlers.media.pixels import upright_rgb
from mmhandlers.media.sniff import is_pdf

PAGE_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:(-)\s*([0-9]{1,9})?\s*)?")

Draw = Callable[[int, int | None], Image.Image]  # from a page's number, and the pixels that are enough

_load_lock = threading.Lock()  # one lazy PIL image may stand in several items of a batch


@dataclass(frozen=True)
class Document:
    """A file whose headers passed the limits. It holds no pixels."""

    numbers: tuple[int, ...]  # the selected pages, from 1, in the order asked
    paged: bool
    animated: bool
    _draw: Draw
    _budget: Budget
    _paid_pixels: list[int] = field(default_factory=list)  # a list, so that they are refunded only once
    pixels: int | None = None  # of a single image
    warnings: tuple[str, ...] = ()  # about the whole file; each reads on from the name of its field
    render_with_words: Callable[[int], tuple[Image.Image, tuple[Word, ...]]] | None = None  # a PDF's page

    def render(self, number: int, max_pixels: int | None = None) -> Image.Image:
        """One page as upright RGB over white. `max_pixels` bounds a PDF page, and says what is enough."""
        self._budget.check_time()
        try:
            with failing_as(damaged("image")):
                return self._draw(number, max_pixels)
        except MediaError:
            with suppress(IndexError):  # the header promised what the file does not hold
                self._budget.refund("pixels", self._paid_pixels.pop())
            raise


def open_document(
    data: bytes | Image.Image,
    budget: Budget,
    *,
    pages: str | None = None,
    password: str | None = None,
    as_viewed: bool = True,
    is_listed: bool = False,
) -> Document:
    """Check an image, TIFF or PDF against the limits, from its headers alone.

    `is_listed` says that `pages` may count a list of images, so that it does not apply to a single one.
    """
    budget.check_time()
    own_pages = None if is_listed else pages
    with failing_as(damaged("image")):
        if isinstance(data, Image.Image):
            return _open_pil(data, own_pages, budget, as_viewed)
        if is_pdf(data):
            return _open_pdf(pdf.PdfFile(data, password, as_viewed), pages, budget)
        headers = read_headers(data, budget, wants_all=not pages)
        read = partial(read_image, data, budget, as_viewed)
        if len(headers) == 1:
            return _single(headers[0], partial(read, headers[0]), own_pages, budget)
        numbers = select_pages(pages, len(headers), budget)
        for number in numbers:
            budget.check_picture(*headers[number - 1].size)
        return _paged(numbers, lambda number, enough: _as_scan(read(headers[number - 1], enough)), budget)


def select_pages(pages: str | None, count: int, budget: Budget) -> tuple[int, ...]:
    """The numbers in a selection such as "1-3,7" or "5-", each once, in the order asked."""
    numbers: dict[int, None] = {}
    for part in dict.fromkeys((pages if pages and pages.strip() else "1-").split(",")):
        budget.check_time()
        match = PAGE_RANGE.fullmatch(part) if len(part) < 100 else None
        if not match:
            raise MediaError("'pages' is not a list of page numbers and ranges. Write it like \"1-3,7\".")
        first = int(match[1])
        last = int(match[3] or count) if match[2] else first
        for number in (first, last):
            if not 1 <= number <= count:
                raise MediaError(f"there is no page {number}. Choose 'pages' from 1 to {count}.")
        if first > last:
            raise MediaError(f"the range {first}-{last} in 'pages' runs backwards. Write {last}-{first}.")
        if count > 1:
            budget.check("pages", max(len(numbers), last - first + 1))
        numbers.update(dict.fromkeys(range(first, last + 1)))
    return tuple(numbers)


def _single(
    header: Header, decode: Callable[[int | None], Image.Image], pages: str | None, budget: Budget
) -> Document:
    numbers, pixels = select_pages(pages, 1, budget), math.prod(header.size)
    if not pixels:
        raise MediaError("the image has no pixels. Send one of at least 1 x 1.")
    budget.check_picture(*header.size)
    budget.spend("pixels", pixels)
    return Document(
        numbers, False, header.animated, lambda _, enough: decode(enough), budget, [pixels], pixels
    )


def _as_scan(page: Image.Image) -> Image.Image:
    """Note how high a scanned page's text is likely to be, unless it is too small to be one."""
    type_pixels = min(page.size) * USUAL_TYPE / USUAL_WIDTH
    return replace(notes_of(page), type_pixels=type_pixels).on(page) if type_pixels > LEGIBLE_PIXELS else page


def _paged(numbers: tuple[int, ...], draw: Draw, budget: Budget) -> Document:
    budget.spend("pages", len(numbers))
    return Document(numbers, True, False, draw, budget)


def _open_pdf(file: pdf.PdfFile, pages: str | None, budget: Budget) -> Document:
    survey = workers.call(budget, pdf.survey, file)

    def read(number: int, enough: int | None, with_words: bool) -> tuple[Image.Image, tuple[Word, ...]]:
        with decoding(min(enough or pdf.MAX_PIXELS, pdf.MAX_PIXELS) * BYTES_PER_PIXEL, budget):
            page = workers.call(budget, pdf.read_page, file, survey, budget, number, enough, with_words)
            return page.image(), page.words

    numbers = select_pages(pages, survey.pages, budget)
    document = _paged(numbers, lambda number, enough: read(number, enough, False)[0], budget)
    return replace(
        document, warnings=survey.warnings, render_with_words=lambda number: read(number, None, True)
    )


def _open_pil(image: Image.Image, pages: str | None, budget: Budget, as_viewed: bool) -> Document:
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise MediaError("a PIL image shows one page of a multi-page TIFF. Send the file's bytes.")
    budget.check_picture(*image.size)
    with _load_lock:
        header = Header(image.size, is_animated(image))

    def decode(_: int | None) -> Image.Image:
        with decoding(math.prod(header.size) * BYTES_PER_PIXEL, budget):
            with _load_lock:
                image.load()
            decoded = upright_rgb(image, borrowed=True, as_viewed=as_viewed)
        return Notes(decoded.warnings).on(decoded.image)

    return _single(header, decode, pages, budget)

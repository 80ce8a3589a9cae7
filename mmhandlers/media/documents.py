"""Every still picture as a document of pages: a photo has one, a PDF or a TIFF may have many."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from mmhandlers.errors import MediaError
from mmhandlers.media import bitmaps, pdf
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as
from mmhandlers.media.pixels import upright_rgb
from mmhandlers.media.sniff import is_pdf

ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # in the others, further pictures are not frames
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

    def render(self, number: int, max_pixels: int | None = None) -> Image.Image:
        """One page as upright RGB over white. `max_pixels` bounds a PDF page, and a JPEG draft."""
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
) -> Document:
    """Check an image, TIFF or PDF against the limits, from its headers alone."""
    budget.check_time()
    with failing_as(damaged("image")):
        if isinstance(data, Image.Image):
            if data.format == "TIFF" and getattr(data, "is_animated", False):
                raise MediaError("a PIL image shows one page of a multi-page TIFF. Send the file's bytes.")
            return _single(data, lambda _: _from_pil(data, as_viewed), pages, budget)
        if is_pdf(data):
            count = pdf.count_pages(data, password, budget)
            draw = partial(pdf.render_page, data, password, budget)
            return _paged(select_pages(pages, count, budget), draw, budget)
        image = bitmaps.open_bitmap(data, budget)
        if isinstance(image, TiffImageFile):
            return _open_tiff(data, image, pages, budget, as_viewed)
        return _single(image, partial(_decode, data, budget, as_viewed, None), pages, budget)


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
    image: Image.Image, decode: Callable[[int | None], Image.Image], pages: str | None, budget: Budget
) -> Document:
    numbers = select_pages(pages, 1, budget)
    if not image.width or not image.height:
        raise MediaError("the image has no pixels. Send one of at least 1 x 1.")
    budget.check_picture(*image.size)
    with _load_lock:
        animated = image.format in ANIMATED_FORMATS and bool(getattr(image, "is_animated", False))
    pixels = image.width * image.height
    budget.spend("pixels", pixels)
    return Document(numbers, False, animated, lambda _, enough: decode(enough), budget, [pixels])


def _paged(numbers: tuple[int, ...], draw: Draw, budget: Budget) -> Document:
    budget.spend("pages", len(numbers))
    return Document(numbers, True, False, draw, budget)


def _open_tiff(
    data: bytes, image: TiffImageFile, pages: str | None, budget: Budget, as_viewed: bool
) -> Document:
    found: list[bitmaps.TiffPage] = []
    for page in bitmaps.tiff_pages(image, budget):
        found.append(page)
        if not pages and len(found) > 1:
            budget.check("pages", len(found))
    if len(found) == 1:
        decode = partial(_decode, data, budget, as_viewed, found[0])
        return _single(bitmaps.open_page(data, budget, found[0]), decode, pages, budget)
    numbers = select_pages(pages, len(found), budget)
    for number in numbers:
        budget.check_picture(*found[number - 1].size)
    return _paged(numbers, lambda n, _: _decode(data, budget, as_viewed, found[n - 1], None), budget)


def _decode(
    data: bytes, budget: Budget, as_viewed: bool, page: bitmaps.TiffPage | None, enough: int | None
) -> Image.Image:
    return bitmaps.decode_bitmap(data, budget, page, enough, as_viewed).image


def _from_pil(image: Image.Image, as_viewed: bool) -> Image.Image:
    with _load_lock:
        image.load()
    return upright_rgb(image, borrowed=True, as_viewed=as_viewed).image

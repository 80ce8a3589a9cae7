"""Read an image file here if it is ordinary, and in a worker if it could abort, hang or balloon."""

import math
from dataclasses import dataclass

from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from mmhandlers.media import bitmaps, workers
from mmhandlers.media.allowance import decoding
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as
from mmhandlers.media.notes import Notes
from mmhandlers.media.pixels import HUGE_PIXELS, Decoded
from mmhandlers.media.sniff import image_format
from mmhandlers.settings import MB

ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # in the others, further pictures are not frames
# Their time and memory follow from the header. The others hold a video codec, or decode slowly in Python.
ORDINARY_FORMATS = ("JPEG", "PNG", "WEBP")
ORDINARY_BYTES = 10 * MB
ORDINARY_SCANS = 32  # each scan of a progressive JPEG takes a dozen bytes, and passes over the whole picture
BYTES_PER_PIXEL = 12  # as it is stored, as RGB, and once more to turn it


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]
    animated: bool = False
    page: bitmaps.TiffPage | None = None


def is_animated(image: Image.Image) -> bool:
    return image.format in ANIMATED_FORMATS and bool(getattr(image, "is_animated", False))


def read_headers(data: bytes, budget: Budget, wants_all: bool) -> list[Header]:
    """Describe each page of an image file. With `wants_all`, too many pages are refused early."""
    if _is_ordinary(data) or image_format(data) is None:
        return _headers(data, budget, wants_all)
    return workers.call(budget, _headers, data, budget, wants_all)


def read_image(
    data: bytes, budget: Budget, as_viewed: bool, header: Header, enough: int | None
) -> Image.Image:
    """Decode one page to upright RGB. `enough` is the number of pixels that it will be shrunk to."""
    pixels = math.prod(header.size)
    arguments = (data, budget, as_viewed, header.page, enough)
    with decoding(pixels * BYTES_PER_PIXEL, budget):
        if pixels <= HUGE_PIXELS and _is_ordinary(data):
            decoded = _decode(*arguments)
        else:
            decoded = workers.call(budget, _decode, *arguments, held_bytes=pixels * BYTES_PER_PIXEL)
    return Notes(decoded.warnings).on(decoded.image)


def _is_ordinary(data: bytes) -> bool:
    name = image_format(data)
    if name not in ORDINARY_FORMATS or len(data) > ORDINARY_BYTES:
        return False
    return name != "JPEG" or data.count(b"\xff\xda") <= ORDINARY_SCANS


def _headers(data: bytes, budget: Budget, wants_all: bool) -> list[Header]:
    with failing_as(damaged("image")):
        image = bitmaps.open_bitmap(data, budget)
        if not isinstance(image, TiffImageFile):
            budget.check_picture(*image.size)
            return [Header(image.size, is_animated(image))]
        headers = []
        for page in bitmaps.tiff_pages(image, budget):
            headers.append(Header(page.size, page=page))
            if wants_all and len(headers) > 1:
                budget.check("pages", len(headers))
        return headers


def _decode(
    data: bytes, budget: Budget, as_viewed: bool, page: bitmaps.TiffPage | None, enough: int | None
) -> Decoded:
    with failing_as(damaged("image")):
        return bitmaps.decode_bitmap(data, budget, page, enough, as_viewed)

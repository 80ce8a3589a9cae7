"""Open and decode image files with Pillow."""

import io
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from pillow_heif import HeifImageFile

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged
from mmhandlers.media.pixels import NARROW_SPAN, Decoded, from_deep, upright_rgb
from mmhandlers.media.profiles import note_colour_codes
from mmhandlers.media.sniff import image_format

# Called directly: Image.open knows formats that start programs, and its global pixel limit is below ours.
# The JPEG class reads only the main picture of an MPO, and the HEIF class starts at the primary one.
READERS: dict[str, Callable[[io.BytesIO], ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "PNM": PpmImagePlugin.PpmImageFile,
    "AVIF": AvifImagePlugin.AvifImageFile,
    "HEIF": HeifImageFile,
}
SUBFILE_TYPE, THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits for pictures that are not pages
OTHER_BYTE = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
KEY_SCALES = {"L;2": 85, "L;4": 17}

UNKNOWN = (
    "the file is not an image or document in a supported format. "
    "Send JPEG, PNG, WebP, GIF, BMP, TIFF, PNM, HEIC, AVIF or PDF."
)


@dataclass(frozen=True)
class TiffPage:
    offset: int
    size: tuple[int, int]


def open_bitmap(data: bytes, budget: Budget) -> ImageFile.ImageFile:
    """Read an image's header, and none of its pixels."""
    name = image_format(data)
    if name is None:
        raise MediaError(UNKNOWN)
    # For an animation, these readers fill a canvas while they open.
    if name == "PNG":
        if data[12:16] != b"IHDR":
            raise MediaError(damaged("image"))
        budget.check_picture(*struct.unpack_from(">II", data, 16))
    elif name == "GIF":
        budget.check_picture(*struct.unpack_from("<HH", data, 6))
    try:
        return READERS[name](io.BytesIO(data))
    except Image.DecompressionBombError:
        raise LimitError(
            f"the picture has more pixels than the {name} decoder takes, whatever "
            "MMHANDLERS_MAX_IMAGE_PIXELS allows. Send a smaller one, or a JPEG."
        ) from None


def tiff_pages(image: TiffImagePlugin.TiffImageFile, budget: Budget) -> Iterator[TiffPage]:
    while True:
        budget.check_time()
        alone = not image.is_animated
        if alone or not image.tag_v2.get(SUBFILE_TYPE, 0) & THUMBNAIL_OR_MASK:
            yield TiffPage(image.tag_v2.offset or 0, image.size)
        if not image.tag_v2.next:
            return
        image.seek(image.tell() + 1)


def decode_bitmap(
    data: bytes,
    budget: Budget,
    page: TiffPage | None = None,
    enough_pixels: int | None = None,
    as_viewed: bool = True,
) -> Decoded:
    """Decode an image file, or one page of a TIFF, to upright RGB."""
    image = open_page(data, budget, page)
    if enough_pixels and budget.settings.jpeg_draft:  # only JPEG can be decoded at a half, quarter or eighth
        scale = math.sqrt(enough_pixels / (image.width * image.height))
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    note_colour_codes(image, data)
    layout = _layout(image)
    if layout in KEY_SCALES and "transparency" in image.info:  # Pillow scales the pixels but not the key
        image.info["transparency"] = image.info["transparency"] % 256 * KEY_SCALES[layout]
    image.load()
    if layout in OTHER_BYTE and ("transparency" in image.info or _is_narrow(image)):
        deep = _with_low_bytes(image, open_page(data, budget, page))
        return upright_rgb(deep, as_viewed=as_viewed, enough=enough_pixels)
    return upright_rgb(image, as_viewed=as_viewed, enough=enough_pixels)


def open_page(data: bytes, budget: Budget, page: TiffPage | None) -> ImageFile.ImageFile:
    image = open_bitmap(_starting_at(data, page) if page else data, budget)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        budget.check_picture(*image.size)
        image.im = Image.new(image.mode, image._tile_size, None).im  # else load() applies Pillow's limit
    return image


def _starting_at(tiff: bytes, page: TiffPage) -> bytes:
    """Point a TIFF's header at `page`. A seek by number would parse all the pages before it, each time."""
    width = 8 if b"+" in tiff[2:4] else 4  # BigTIFF has longer offsets
    pointer = page.offset.to_bytes(width, "little" if tiff.startswith(b"II") else "big")
    if tiff[width : 2 * width] == pointer:
        return tiff
    return b"".join((tiff[:width], pointer, memoryview(tiff)[2 * width :]))


def _layout(image: ImageFile.ImageFile) -> str:
    """Pillow's name for how the file stores a pixel."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _is_narrow(image: Image.Image) -> bool:
    extrema = np.array(image.getextrema())
    return bool(extrema.max() - extrema.min() < 255 * NARROW_SPAN)


def _with_low_bytes(high: Image.Image, low: ImageFile.ImageFile) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour. Reading it in the other byte order gives the low one."""
    layout = OTHER_BYTE[_layout(low)]
    low.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile in low.tile
    ]
    values = np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)
    image = from_deep(values, high.info.get("transparency"))
    image.info = {key: value for key, value in high.info.items() if key != "transparency"}
    return image

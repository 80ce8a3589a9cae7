"""From a decoded image of any mode to upright 8-bit sRGB, as a viewer shows it."""

import math
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from mmhandlers.errors import MediaError
from mmhandlers.media.backdrop import WHITE, backdrop_for, flatten
from mmhandlers.media.profiles import Conversion, conversion_of, inks_to_rgb, profile_space
from mmhandlers.media.proportions import pixel_shape, with_square_pixels
from mmhandlers.media.viewing import not_corrected

# What makes an image upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
HUGE_PIXELS = 32_000_000
# Deep values that span less than this share of their scale would look blank, so they are stretched.
NARROW_SPAN = 1 / 4
# A correction that is left out is warned of when it is larger than these.
NOTICED_STRETCH = 1.1
NOTICED_SHIFT = 8  # levels
INKS_LOST = (
    "was turned from CMYK into RGB without its profile before it arrived, so its colours are off. "
    "Send the file as base64."
)


class Decoded(NamedTuple):
    image: Image.Image
    warnings: tuple[str, ...] = ()  # each reads on from the name of a field: "image " + warning


def upright_rgb(
    image: Image.Image, *, borrowed: bool = False, as_viewed: bool = True, enough: int | None = None
) -> Decoded:
    """Make a new RGB image with no metadata, so that nothing later can turn or convert it again.

    It may share its pixels with `image`, unless that is `borrowed`: a 200 MP photo takes 800 MB.
    A huge one comes back smaller, where far fewer pixels are `enough`.
    """
    image.load()  # first, because loading a TIFF applies its orientation and removes the tag
    turn, shape = _turn(image), pixel_shape(image)
    convert, factor = conversion_of(image), _reduction(image, enough) if as_viewed else 1
    if factor > 1 and image.mode in ("1", "L") and not image.has_transparency_data:
        image, factor = image.convert("L").reduce(factor), 1  # as RGB, it would take four times as much
    rgb, warnings = to_rgb(image, convert, as_viewed)
    rgb = rgb.reduce(factor) if factor > 1 else rgb
    if as_viewed and shape != 1:
        rgb = with_square_pixels(rgb, shape)
    elif max(shape, 1 / shape) > NOTICED_STRETCH:
        warnings += (not_corrected("has pixels that are not square, and was read out of proportion"),)
    if image.mode == "RGB" and image.format is None and profile_space(image) == b"CMYK":
        warnings += (INKS_LOST,)
    if turn is not None:
        rgb = rgb.transpose(turn)
    elif rgb is image:
        rgb = image.copy() if borrowed else image._new(image.im)
    rgb.info = {}
    return Decoded(rgb, warnings)


def _reduction(image: Image.Image, enough: int | None) -> int:
    if not enough or (pixels := image.width * image.height) <= HUGE_PIXELS:
        return 1
    return int(math.sqrt(pixels / max(enough, min(9 * enough, HUGE_PIXELS / 2))))


def to_rgb(image: Image.Image, convert: Conversion | None, as_viewed: bool) -> Decoded:
    """Give the image as opaque sRGB; the same object if it is that already.

    Without `as_viewed`, `convert` is not applied and the backdrop is always white.
    """
    colours, warnings = _eight_bits(image), []
    backdrop = backdrop_for(colours) if colours.mode == "RGBA" else WHITE
    if not as_viewed:
        if backdrop != WHITE:
            warnings.append(
                not_corrected("is light on a transparent ground, and was read over white, which hides it")
            )
        if convert and _shift(colours, convert) > NOTICED_SHIFT:
            warnings.append(not_corrected("is not in sRGB, and was read in the wrong colours"))
        convert, backdrop = None, WHITE
    return Decoded(_opaque(colours, convert, backdrop), tuple(warnings))


def _eight_bits(image: Image.Image) -> Image.Image:
    """RGB, or RGBA if it has transparency."""
    if image.mode == "F" or image.mode.startswith("I"):
        return from_deep(np.asarray(image), image.info.get("transparency"))
    if image.has_transparency_data and image.mode != "RGBA":
        return (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    if image.mode == "CMYK":
        return inks_to_rgb(image)
    return image if image.mode in ("RGB", "RGBA") else image.convert("RGB")


def _opaque(colours: Image.Image, convert: Conversion | None, backdrop: int) -> Image.Image:
    if colours.mode == "RGB":
        return convert(colours) if convert else colours
    return flatten(convert(colours.convert("RGB")) if convert else colours, colours, backdrop)


def _shift(colours: Image.Image, convert: Conversion) -> float:
    """By how many levels a conversion moves the picture on average, apart from a white ground."""
    sample = colours.resize((64, 64), Image.Resampling.NEAREST)
    before, after = (np.asarray(_opaque(sample, each, WHITE), int) for each in (None, convert))
    content = before.min(axis=2) < 250
    return float(np.abs(after - before)[content].mean()) if content.any() else 0


def from_deep(values: np.ndarray, transparent: int | tuple[int, ...] | None) -> Image.Image:
    """Scale 16-bit, 32-bit or float values, (height, width) or (height, width, 3), to RGB."""
    hidden = ~np.isfinite(values)  # NaN marks "no data"
    if transparent is not None:
        keyed = values == np.asarray(transparent)
        hidden |= keyed.all(axis=2, keepdims=True) if values.ndim == 3 else keyed
    elif hidden.all():
        raise MediaError("the image holds no finite values. Export it again with 8 or 16 bits.")
    black, white = _levels(values[~hidden] if hidden.any() else values)
    scaled = values.astype(np.float32)
    scaled[hidden] = white
    scaled *= 255 / (white - black)
    scaled -= black * 255 / (white - black)
    return Image.fromarray(scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)).convert("RGB")


def _levels(values: np.ndarray) -> tuple[float, float]:
    """The values to show as black and as white."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    scales = (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535)
    scale = next((scale for scale in scales if high <= scale), high)
    if low == high or (low >= 0 and high - low >= scale * NARROW_SPAN):
        return 0, scale
    return low, high


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show a picture with unreadable EXIF as it is stored
        return None

"""From a decoded image of any mode to upright 8-bit RGB over white."""

import io
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from mmhandlers.errors import MediaError
from mmhandlers.media.proportions import true_size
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
# Deep values that span less than this share of their scale would look blank, so they are stretched.
NARROW_SPAN = 1 / 4


class Decoded(NamedTuple):
    image: Image.Image
    warnings: tuple[str, ...] = ()  # each reads on from the name of a field: "image " + warning


def upright_rgb(image: Image.Image, *, borrowed: bool = False, as_viewed: bool = True) -> Decoded:
    """A new RGB image with no metadata, so that nothing later can turn it again.

    It may share its pixels with `image`, unless that is `borrowed`: a 200 MP photo takes 800 MB.
    """
    image.load()  # first, because loading a TIFF applies its orientation and removes the tag
    turn = _turn(image)
    rgb = to_rgb(image)
    warnings = []
    if (size := true_size(image)) != image.size:
        if as_viewed:
            rgb = rgb.resize(size)
        else:
            warnings.append(not_corrected("has pixels that are not square, and was read out of proportion"))
    if turn is not None:
        rgb = rgb.transpose(turn)
    elif rgb is image:
        rgb = image.copy() if borrowed else image._new(image.im)
    rgb.info = {}
    return Decoded(rgb, tuple(warnings))


def to_rgb(image: Image.Image) -> Image.Image:
    """The image as RGB over white; the same object if it is that already."""
    if image.mode == "F" or image.mode.startswith("I"):
        return from_deep(np.asarray(image), image.info.get("transparency"))
    if image.has_transparency_data:
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(rgba, mask=rgba)
        return white
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # a broken profile leaves the plain formula
            inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            flags = ImageCms.Flags.BLACKPOINTCOMPENSATION
            intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(inks, screen, "CMYK", "RGB", intent, flags=flags).apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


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

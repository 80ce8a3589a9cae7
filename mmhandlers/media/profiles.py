"""Find what an image says about its colours, and the conversion from them to sRGB."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
from PIL import Image, ImageCms

from mmhandlers.media.colour_spaces import ColourSpace

Conversion = Callable[[Image.Image], Image.Image]  # from RGB to RGB

# Where the codes of the primaries and the curve stand, in the formats for which Pillow does not tell them.
CODES = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}
PIXELS_FOLLOW = {"PNG": b"IDAT", "AVIF": b"mdat"}
KEPT_PROFILE_BYTES = 100_000  # the conversions of profiles up to this size are kept
PROBE = Image.fromarray(
    (np.indices((6, 6, 6)).reshape(3, 1, -1).transpose(1, 2, 0) * 40 + 28).astype(np.uint8)
)
SAME_WITHIN = 3  # levels; the many sRGB profiles differ by this much


def note_colour_codes(image: Image.Image, data: bytes) -> None:
    """Put a file's colour codes into the image's `info`, under the name that pillow-heif gives them."""
    if (name := image.format or "") not in CODES:
        return
    if found := re.search(CODES[name], memoryview(data)[: max(data.find(PIXELS_FOLLOW[name]), 0)], re.DOTALL):
        image.info["nclx_profile"] = {"color_primaries": found[1][0], "transfer_characteristics": found[2][0]}
        if name == "PNG":  # there the codes overrule a profile; in the other formats it is the reverse
            image.info.pop("icc_profile", None)


def profile_space(image: Image.Image) -> bytes:
    """What the image's ICC profile describes, such as b"RGB ", b"GRAY" or b"CMYK"; empty if it has none."""
    profile = image.info.get("icc_profile")
    return profile[16:20] if isinstance(profile, bytes) else b""


def conversion_of(image: Image.Image) -> Conversion | None:
    """None for sRGB, and for a description that is broken or does not fit: viewers, too, pass over those."""
    info, kind = image.info, profile_space(image)
    if kind == b"RGB " or (kind == b"GRAY" and _is_grey(image)):
        profile = info["icc_profile"]
        return _kept_conversion(profile) if len(profile) <= KEPT_PROFILE_BYTES else _conversion(profile)
    space = ColourSpace()
    if codes := info.get("nclx_profile"):
        space = ColourSpace.from_codes(codes.get("color_primaries"), codes.get("transfer_characteristics"))
    elif "srgb" not in info:
        space = ColourSpace.from_png(info.get("gamma"), info.get("chromaticity"))
    return None if space == ColourSpace() else space.to_srgb


def inks_to_rgb(image: Image.Image) -> Image.Image:
    """CMYK by its profile; by the plain formula if that is broken or missing."""
    transform = _transform(image.info.get("icc_profile") or b"", "CMYK")
    return transform.apply(image) if transform else image.convert("RGB")


def _is_grey(image: Image.Image) -> bool:
    """The stock host turns a grey image into RGB, and leaves it its profile."""
    return (
        image.resize((16, 16), Image.Resampling.NEAREST)
        .convert("RGB")
        .convert("HSV")
        .getchannel("S")
        .getbbox()
        is None
    )


def _conversion(profile: bytes) -> Conversion | None:
    is_grey = profile[16:20] == b"GRAY"
    if (transform := _transform(profile, "L" if is_grey else "RGB")) is None:
        return None
    convert: Conversion = transform.apply
    if is_grey:
        ramp = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256))))
        convert = partial(Image.Image.point, lut=list(ramp.getchannel("G").tobytes()) * 3)
    moved = np.abs(np.asarray(convert(PROBE), int) - np.asarray(PROBE)).max()
    return convert if moved > SAME_WITHIN else None


_kept_conversion = lru_cache(maxsize=32)(_conversion)


def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(OSError, ImageCms.PyCMSError):
        source, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
        return ImageCms.buildTransform(source, screen, mode, "RGB", intent, flags=flags)
    return None

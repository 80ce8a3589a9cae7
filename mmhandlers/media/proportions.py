"""The true proportions of an image whose pixels are not square."""

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

LOWEST_DPI, HIGHEST_DPI = 50, 4_800
DEFAULT_DPI = 72  # beside another value, it means that a program set only one of the two
SQUARE_WITHIN = 1.03
MOST_STRETCH = 4.2  # a fax of 408 x 98 dpi
PAPER_SHAPES = (1.25, 1.45)  # height over width, around Letter's and A4's
STRETCHED_PIXELS = 40_000_000  # past this, the finer side shrinks instead


def pixel_shape(image: Image.Image) -> float:
    """A pixel's height over its width, in the loaded image. It is 1 wherever the file is not credible."""
    try:
        shape = _stated_shape(image)
    except (TypeError, ValueError, ArithmeticError):
        return 1
    if not SQUARE_WITHIN < max(shape, 1 / shape) <= MOST_STRETCH:
        return 1
    # A fax that already has the shape of paper was corrected by a program that kept its tags.
    is_page = PAPER_SHAPES[0] < image.height / image.width < PAPER_SHAPES[1]
    return 1 if is_page and shape > 1.9 else shape


def with_square_pixels(image: Image.Image, shape: float) -> Image.Image:
    """Stretch the coarser side, so that no detail is lost."""
    if image.width * image.height * max(shape, 1 / shape) > STRETCHED_PIXELS:
        across, down = min(1 / shape, 1), min(shape, 1)
    else:
        across, down = max(1 / shape, 1), max(shape, 1)
    return image.resize((max(round(image.width * across), 1), max(round(image.height * down), 1)))


def _stated_shape(image: Image.Image) -> float:
    # Not the bare ratios of PNG and JPEG: FFmpeg writes them the other way round than their standards say.
    across, down = map(float, image.info.get("resolution") or image.info.get("dpi") or (0, 0))
    if not all(LOWEST_DPI <= dpi <= HIGHEST_DPI and round(dpi) != DEFAULT_DPI for dpi in (across, down)):
        return 1
    # Loading a TIFF turns it upright, and leaves its resolutions as they were.
    turned = isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.ImageWidth) != image.width
    return down / across if turned else across / down

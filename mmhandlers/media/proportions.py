"""The true proportions of an image whose pixels are not square."""

from PIL import Image


def true_size(image: Image.Image) -> tuple[int, int]:
    """The size with square pixels. The coarser side is stretched, so that no detail is lost."""
    across, down = map(float, image.info.get("dpi", (1, 1)))
    if (
        not (50 <= across <= 2400 and 50 <= down <= 2400)
        or not 1.05 < max(across / down, down / across) < 4.5
    ):
        return image.size
    finest = max(across, down)
    return round(image.width * finest / across), round(image.height * finest / down)

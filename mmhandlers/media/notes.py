"""What a decoder found out about a picture. It travels in the image's `info`, through crops and turns."""

from dataclasses import dataclass

from PIL import Image

KEY = "mmhandlers"
LEGIBLE_PIXELS = 6  # the size of type, below which its letters run together
USUAL_TYPE, USUAL_WIDTH = 10, 612  # points, for a scan


@dataclass(frozen=True)
class Notes:
    warnings: tuple[str, ...] = ()  # each reads on from the picture's name: "Page 2 of image " + warning
    type_pixels: float | None = None  # how high a page's text was drawn; None where it has none

    def on(self, image: Image.Image) -> Image.Image:
        if self != Notes():
            image.info[KEY] = self
        return image


def notes_of(image: Image.Image) -> Notes:
    return image.info.get(KEY, Notes())

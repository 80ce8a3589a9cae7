"""Images for Pixtral's tower, which several families use. Each keeps its own height and width."""

import math
from collections.abc import Iterator
from typing import Any

from PIL import Image

from mmhandlers.media.parts import Sizing
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.positions import Piece
from mmhandlers.processing.sizing import Size, Sizer, snap, snap_sized


class PixtralSizer(Sizer):
    """The processor shrinks an image to a longest side, then rounds both sides up to whole tokens."""

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.step: int = processor.patch_size * processor.spatial_merge_size
        self.longest: int = self.image_processor.size["longest_edge"]

    def _resize(self, image: Image.Image, sizing: Sizing) -> Image.Image:
        if sizing.resized_width and sizing.resized_height:
            image = image.resize(snap_sized(image.size, self.step, sizing))
        shrunk = self._shrunk(image)
        width, height = (math.ceil(side / self.step) * self.step for side in shrunk)
        if width * height > (sizing.max_pixels or math.inf):
            width, height = snap(shrunk, self.step, None, sizing.max_pixels)
        elif min(shrunk) > self.step:
            return image
        # transformers fails on an image of one token, and LightOnOCR would give a thin strip none.
        return image.resize((2 * width if width == height == self.step else width, height))

    def _shrunk(self, image: Image.Image) -> Size:
        ratio = max(1, max(image.size) / self.longest)
        return max(1, int(image.width / ratio)), max(1, int(image.height / ratio))

    def tokens(self, image: Image.Image) -> int:
        columns, rows = (math.ceil(side / self.step) for side in self._shrunk(image))
        return (columns + 1) * rows  # a token ends each row

    def pixels_for(self, tokens: int) -> int:
        most_rows = math.ceil(self.longest / self.step)
        return max(1, tokens - most_rows, tokens // 2) * self.step**2


def sized_images(inputs: Inputs, step: int) -> Iterator[Piece]:
    """Split images that were padded to one size. Each has a token for every square of `step` pixels."""
    if "image_sizes" in inputs:
        for pixels, size in zip(inputs["pixel_values"].split(1), inputs["image_sizes"].split(1), strict=True):
            height, width = size[0].tolist()
            own = {"pixel_values": pixels[..., :height, :width], "image_sizes": size}
            yield own, (height // step) * (width // step)

"""Size an image for each family of processor, so that max_pixels caps its cost in all of them."""

import math
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageOps
from qwen_vl_utils import vision_process as qwen
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from transformers.image_utils import SizeDict

from mmhandlers.media.parts import Sizing

MAX_RATIO = qwen.MAX_RATIO  # the Qwen and GLM processors refuse longer strips
USUAL_STEP = 28  # for a part that asks another family for a size, in Qwen's terms
TILING_OPTIONS = ("image_grid_pinpoints", "max_image_tiles", "max_tiles", "max_slice_nums", "do_pan_and_scan")
Size = tuple[int, int]  # width, height


def pad_to(image: Image.Image, width: int, height: int) -> Image.Image:
    """Add white to the right and below, where the image is smaller than this."""
    border = (0, 0, max(0, width - image.width), max(0, height - image.height))
    return ImageOps.expand(image, border, "white") if any(border) else image


def pad_strip(image: Image.Image) -> Image.Image:
    if max(image.size) <= min(image.size) * MAX_RATIO:
        return image
    side = math.ceil(2 * max(image.size) / MAX_RATIO)  # well inside the limit, so that rounding stays there
    return pad_to(image, side, side)


def shrink(image: Image.Image, max_pixels: int | None) -> Image.Image:
    if max_pixels is None or image.width * image.height <= max_pixels:
        return image
    scale = math.sqrt(max_pixels / (image.width * image.height))
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))


def snap(size: Size, step: int, min_pixels: int | None, max_pixels: int | None) -> Size:
    """Qwen's rule: sides are multiples of `step`, and the area lies between the limits."""
    ceiling = qwen.IMAGE_MAX_TOKEN_NUM * step**2
    most = max(step**2, min(max_pixels or ceiling, ceiling))
    least = min(min_pixels or qwen.IMAGE_MIN_TOKEN_NUM * step**2, most)
    width, height = (max(side, math.ceil(max(size) / MAX_RATIO)) for side in size)
    height, width = qwen.smart_resize(height, width, step, least, most)
    if min(width, height) == 0 or width * height > most:  # rounding, under a tight cap
        scale = min(1.0, math.sqrt(most / max(1, width * height)))
        short = max(step, int(min(width, height) * scale) // step * step)
        long = max(step, min(max(width, height), most // short // step * step))
        width, height = (long, short) if size[0] >= size[1] else (short, long)
    return min(width, height * MAX_RATIO), min(height, width * MAX_RATIO)


def snap_sized(size: Size, step: int, sizing: Sizing) -> Size:
    if sizing.resized_width and sizing.resized_height:
        return snap((sizing.resized_width, sizing.resized_height), step, None, sizing.max_pixels)
    return snap(size, step, sizing.min_pixels, sizing.max_pixels)


def _lowest_cap(sizings: Sequence[Sizing]) -> int | None:
    return min((sizing.max_pixels for sizing in sizings if sizing.max_pixels), default=None)


class Sizer:
    """For any processor: shrink the image, and leave the rest to it."""

    def __init__(self, processor: Any) -> None:
        self.image_processor = processor.image_processor

    def fit(self, image: Image.Image, sizing: Sizing) -> Image.Image:
        if sizing.max_side and max(image.size) > sizing.max_side:
            image = image.copy()
            image.thumbnail((sizing.max_side, sizing.max_side), Image.Resampling.BICUBIC)
        return pad_strip(self._resize(image, sizing))

    def _resize(self, image: Image.Image, sizing: Sizing) -> Image.Image:
        if sizing.resized_width and sizing.resized_height:
            image = image.resize(snap_sized(image.size, USUAL_STEP, sizing))
        return shrink(image, sizing.max_pixels)

    def own_scale(self, size: Size) -> float:
        """Tell by how much the processor scales an image's longer side by itself; 1 where that is unknown."""
        own = self.image_processor
        if any(getattr(own, name, None) for name in TILING_OPTIONS):
            return 1
        sides = getattr(own, "crop_size" if getattr(own, "do_center_crop", False) else "size", None) or {}
        side = sides.get("height") or sides.get("longest_edge") or max(size)
        tiles = getattr(own, "max_patches", None) or 1
        return side * min(math.sqrt(tiles / math.prod(size)), tiles / max(size))

    def tokens(self, image: Image.Image) -> int:
        """What a fitted image will cost; 0 when only the processor can tell."""
        return 0

    def pixels_for(self, tokens: int) -> int | None:
        """The max_pixels that keeps an image within so many tokens."""
        return None

    def processor_options(self, sizings: Sequence[Sizing]) -> dict[str, Any]:
        """What stops the processor from undoing `fit`, for the images of one prompt."""
        cap = _lowest_cap(sizings)
        most = getattr(self.image_processor, "max_patches", None)  # InternVL, GOT-OCR and their like
        if not cap or not most:
            return {}
        tile = self.image_processor.size["height"] * self.image_processor.size["width"]
        return {"max_patches": min(most, max(1, cap // tile - 1))}


class GridSizer(Sizer):
    """One token for each square of `step` pixels, as in GLM-OCR."""

    frames_per_image = 1  # as the processor counts them against its ceiling

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        image_processor = self.image_processor
        self.step: int = image_processor.patch_size * image_processor.merge_size
        self.floor: int = image_processor.size["shortest_edge"]  # areas, despite their names
        self.ceiling: int = image_processor.size["longest_edge"] // self.frames_per_image

    def _resize(self, image: Image.Image, sizing: Sizing) -> Image.Image:
        image = pad_strip(image)
        size = snap_sized(image.size, self.step, sizing)
        return image if size == snap(image.size, self.step, None, None) else image.resize(size)

    def own_scale(self, size: Size) -> float:
        return min(1, math.sqrt(self.ceiling / math.prod(size)))

    def tokens(self, image: Image.Image) -> int:
        width, height = snap(image.size, self.step, None, self.ceiling)
        return width * height // self.step**2 + 2  # and the tokens that open and close it

    def pixels_for(self, tokens: int) -> int:
        return max(1, tokens - 2) * self.step**2

    def processor_options(self, sizings: Sequence[Sizing]) -> dict[str, Any]:
        # Near its floor, the processor would scale a capped image back up.
        if (_lowest_cap(sizings) or math.inf) >= 2 * self.floor:
            return {}
        return {"size": {"shortest_edge": 1, "longest_edge": self.image_processor.size["longest_edge"]}}


class QwenSizer(GridSizer):
    """Resizes with Pillow before the processor does, as qwen-vl-utils does: the pixels must be the same."""

    def _resize(self, image: Image.Image, sizing: Sizing) -> Image.Image:
        if sizing.resizer == "processor":
            return super()._resize(image, sizing)
        image = pad_strip(image)
        return image.resize(snap_sized(image.size, self.step, sizing))

    def processor_options(self, sizings: Sequence[Sizing]) -> dict[str, Any]:
        if all(sizing.resizer == "utils" for sizing in sizings):
            return {"do_resize": False}
        return super().processor_options(sizings)


class TileSizer(Sizer):
    """Idefics3 and SmolVLM scale every image to one long side, up or down, then cut it into tiles."""

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.tile: int = self.image_processor.max_image_size["longest_edge"]
        self.tokens_per_tile = processor.image_seq_len + 3  # and its row, column and separator tokens

    def _resize(self, image: Image.Image, sizing: Sizing) -> Image.Image:
        image = pad_strip(image)
        side = self.image_processor.size["longest_edge"]
        ratio = min(image.size) / max(image.size)
        while side > self.tile and self._tiles(side, side * ratio) * self.tile**2 > (
            sizing.max_pixels or math.inf
        ):
            side = (side - 1) // self.tile * self.tile
        size = SizeDict(longest_edge=side)
        if self.image_processor.backend == "pil":  # with torchvision before 0.27, which lacks Lanczos
            array = self.image_processor.resize(
                pil_to_tensor(image).numpy(), size, resample=self.image_processor.resample
            )
            return Image.fromarray(array.transpose(1, 2, 0))
        pixels = self.image_processor.resize(
            pil_to_tensor(image)[None], size, resample=self.image_processor.resample
        )
        return to_pil_image(pixels[0])

    def _tiles(self, width: float, height: float) -> int:
        cells = math.ceil(width / self.tile) * math.ceil(height / self.tile)
        return cells + 1 if cells > 1 and self.image_processor.do_image_splitting else 1  # and an overview

    def tokens(self, image: Image.Image) -> int:
        return self._tiles(*image.size) * self.tokens_per_tile

    def pixels_for(self, tokens: int) -> int:
        return max(1, tokens // self.tokens_per_tile) * self.tile**2

    def processor_options(self, sizings: Sequence[Sizing]) -> dict[str, Any]:
        return {"do_resize": False}  # done above, for each image by its own cap


def choose_sizer(processor: Any) -> Sizer:
    """Tell by the processor alone, for a family that names none."""
    size = getattr(processor.image_processor, "size", None) or {}
    has_areas = size.get("shortest_edge") and size.get("longest_edge")
    return (GridSizer if has_areas and getattr(processor.image_processor, "merge_size", None) else Sizer)(
        processor
    )

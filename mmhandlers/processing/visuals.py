"""Decode and size all the images and videos of one prompt, so that together they fit the context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from PIL import Image

from mmhandlers.errors import LimitError
from mmhandlers.media.ahead import map_ahead
from mmhandlers.media.cache import ByteCache, cache_bytes
from mmhandlers.media.parts import Picture, Sizing, naming
from mmhandlers.processing.frames import TOKENS_AROUND_A_PAIR, QwenClip
from mmhandlers.processing.sizing import Sizer
from mmhandlers.settings import Settings

DECODERS = 4


@dataclass(frozen=True)
class Visuals:
    images: list[Image.Image]
    clips: list[QwenClip]
    sizings: list[Sizing]  # as they were applied to the images
    warnings: tuple[str, ...] = ()


class VisualFitter:
    def __init__(self, sizer: Sizer, settings: Settings) -> None:
        self.sizer = sizer
        self.settings = settings
        self.cache: ByteCache[Image.Image] = ByteCache(cache_bytes(settings, "images"))

    def fit_one(self, picture: Picture, cap: int | None = None) -> Image.Image:
        sizing = _capped(picture.sizing, cap)
        if (image := self.cache.get((picture.identity, sizing))) is None:
            with naming(picture.field):
                image = self.sizer.fit(picture.render(self._enough(picture, sizing)), sizing)
            if picture.identity:
                self.cache.put((picture.identity, sizing), image, 4 * image.width * image.height)
        return image

    def _enough(self, picture: Picture, sizing: Sizing) -> int | None:
        """How many pixels need to be decoded."""
        if sizing.max_side and not picture.page:  # a page is rendered whole, and then shrunk like any image
            return _capped(sizing, sizing.max_side**2).max_pixels
        return sizing.max_pixels

    def fit(self, pictures: Sequence[Picture], clips: Sequence[QwenClip], room: int) -> Visuals:
        """`room` is the number of tokens that they may take."""
        visuals = self._within(pictures, clips, room, None)
        if visuals is not None:
            return visuals
        pairs = sum(clip.pairs for clip in clips)
        cap = self.sizer.pixels_for((room - pairs * TOKENS_AROUND_A_PAIR) // (len(pictures) + pairs))
        visuals = self._within(pictures, clips, room, cap)
        if visuals is None:
            raise LimitError(
                "The images and frames do not fit the model's context beside the text, even at their "
                "smallest. Send fewer of them, or less text."
            )
        warning = (
            f"Images and frames were scaled down to at most {cap} pixels each, to fit the model's context."
        )
        return replace(visuals, warnings=(warning,))

    def _within(
        self, pictures: Sequence[Picture], clips: Sequence[QwenClip], room: int, cap: int | None
    ) -> Visuals | None:
        """Gives up as soon as the room is spent, before the rest is decoded."""
        clips = [replace(clip, cap=cap) for clip in clips]
        tokens, pixels, images = sum(clip.tokens for clip in clips), 0, []
        if clips and tokens > room:
            return None
        for image in map_ahead(partial(self.fit_one, cap=cap), pictures, DECODERS):
            images.append(image)
            tokens += self.sizer.tokens(image)
            pixels += image.width * image.height
            if tokens > max(room, 0):
                return None
            if pixels > self.settings.max_image_pixels:
                raise LimitError(
                    f"The images of one prompt hold more than {self.settings.max_image_pixels} pixels "
                    "(MMHANDLERS_MAX_IMAGE_PIXELS). Send fewer, or set 'max_pixels'."
                )
        return Visuals(images, clips, [_capped(picture.sizing, cap) for picture in pictures])


def _capped(sizing: Sizing, cap: int | None) -> Sizing:
    return sizing if cap is None else replace(sizing, max_pixels=min(cap, sizing.max_pixels or cap))

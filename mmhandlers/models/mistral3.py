"""Mistral Small 3.1 and Ministral 3."""

from collections.abc import Iterator
from typing import Any

from mmhandlers.models.family import Family
from mmhandlers.models.pixtral import PixtralSizer, sized_images
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.positions import Piece


class Mistral3(Family):
    name = "Mistral 3"
    model_types: tuple[str, ...] = ("mistral3",)
    kinds = ("vision",)  # as an embedder it is any other model: this sizer would change stored vectors
    float16 = "untried"
    sizer = PixtralSizer
    has_fast_path = True
    backbones = ("mistral", "ministral3", "qwen3")
    encodes_alone = True  # the tower masks every patch of a call against every other

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        return sized_images(inputs, base.config.vision_config.patch_size * base.config.spatial_merge_size)

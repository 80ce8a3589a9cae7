"""LLaVA, and Pixtral 12B, which is published as one."""

from collections.abc import Iterator
from typing import Any

from mmhandlers.models.family import Family
from mmhandlers.models.pixtral import sized_images
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.positions import Piece, tiles, tokens_per_tile


class Llava(Family):
    name = "LLaVA"
    model_types = ("llava",)
    float16 = "untried"
    has_fast_path = True
    backbones = ("llama", "mistral", "qwen2", "qwen3")

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        if "image_sizes" in inputs:
            return sized_images(inputs, base.config.vision_config.patch_size)
        return tiles(inputs, tokens_per_tile(inputs, base.config))

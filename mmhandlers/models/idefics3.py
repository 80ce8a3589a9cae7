"""Idefics3: SmolVLM and granite-docling."""

from collections.abc import Iterator
from typing import Any

from mmhandlers.models.family import Family
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.positions import Piece
from mmhandlers.processing.sizing import TileSizer


class Idefics3(Family):
    name = "Idefics3 (SmolVLM, granite-docling)"
    model_types: tuple[str, ...] = ("idefics3",)
    sizer = TileSizer
    has_fast_path = tested_with_media = True
    backbones = ("llama",)

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        if "pixel_attention_mask" in inputs:  # [1, tiles, height, width], and each tile is encoded alone
            tiles = (inputs[name].split(1, 1) for name in ("pixel_values", "pixel_attention_mask"))
            for pixels, mask in zip(*tiles, strict=True):
                yield {"pixel_values": pixels, "pixel_attention_mask": mask.bool()}, base.image_seq_len

"""InternVL, in the repos that were converted for transformers, whose names end in -hf."""

from collections.abc import Iterator
from typing import Any

from mmhandlers.models.family import Family
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.frames import Stills
from mmhandlers.processing.positions import Piece, tiles, tokens_per_tile


class InternVL(Family):
    name = "InternVL"
    model_types = ("internvl",)
    float16 = "untried"
    stills = Stills(caption="Frame{number}: ", closing="", is_one_tile=True)
    has_fast_path = True
    backbones = ("llama", "qwen2", "qwen3")

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        return tiles(inputs, tokens_per_tile(inputs, base.config))

"""Gemma 3."""

from collections.abc import Iterator
from typing import Any

from mmhandlers.models.family import Family
from mmhandlers.network.layer_parts import LayerForm
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.positions import Piece, tiles


class Gemma3(Family):
    name = "Gemma 3"
    model_types = ("gemma3",)
    float16 = "broken"  # its residual stream passes 65,504
    has_fast_path = images_see_both_ways = True
    layer_kinds = ("full_attention", "sliding_attention")
    layer_form = LayerForm(
        (
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ),
        norms_add_one=True,
    )

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        return tiles(inputs, base.config.mm_tokens_per_image)

"""Qwen2-Audio, which answers about a recording."""

from collections.abc import Iterator
from typing import Any

import transformers

from mmhandlers.models.family import Family
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.positions import Piece


class Qwen2Audio(Family):
    name = "Qwen2-Audio"
    model_types = ("qwen2_audio",)
    kinds = ("audio",)
    task = "audio-chat"
    auto_class = transformers.AutoModelForSeq2SeqLM
    tokens_per_second = 25
    has_fast_path = tested_with_media = True

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        if "input_features" in inputs:
            clips = (inputs[name].split(1) for name in ("input_features", "feature_attention_mask"))
            for spectrum, mask in zip(*clips, strict=True):
                _, tokens = base.audio_tower._get_feat_extract_output_lengths(mask.sum())
                yield {"input_features": spectrum, "feature_attention_mask": mask}, int(tokens)

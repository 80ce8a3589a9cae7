"""Qwen2-VL and Qwen2.5-VL."""

from mmhandlers.models.family import Family
from mmhandlers.processing.sizing import QwenSizer


class Qwen2VL(Family):
    name = "Qwen2-VL, Qwen2.5-VL"
    model_types = ("qwen2_vl", "qwen2_5_vl")
    float16 = "risky"
    sizer = QwenSizer
    has_fast_path = packs_tower = tested_with_media = True

"""Qwen3-VL, with its embedder and its reranker."""

from mmhandlers.models.family import Family
from mmhandlers.processing.sizing import QwenSizer


class Qwen3VL(Family):
    name = "Qwen3-VL"
    model_types: tuple[str, ...] = ("qwen3_vl",)
    sizer = QwenSizer
    pooled_token = "<|endoftext|>"
    has_fast_path = packs_tower = tested_with_media = True

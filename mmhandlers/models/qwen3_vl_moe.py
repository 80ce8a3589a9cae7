"""Qwen3-VL with experts."""

from mmhandlers.models.qwen3_vl import Qwen3VL


class Qwen3VLMoe(Qwen3VL):
    name = "Qwen3-VL-MoE"
    model_types = ("qwen3_vl_moe",)
    float16 = "untried"
    tested_with_media = False

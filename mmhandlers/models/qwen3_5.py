"""Qwen3.5, in which three layers of four have linear attention."""

from mmhandlers.models.family import Family
from mmhandlers.network.layer_parts import LayerForm
from mmhandlers.processing.sizing import QwenSizer


class Qwen35(Family):
    name = "Qwen3.5"
    model_types = ("qwen3_5", "qwen3_5_moe")
    float16 = "untried"
    sizer = QwenSizer
    has_fast_path = packs_tower = True
    layer_kinds = ("full_attention", "linear_attention")
    layer_form = LayerForm(norms_add_one=True, gates_attention=True)

"""GLM-OCR."""

from mmhandlers.models.family import Family
from mmhandlers.network.layer_parts import LayerForm
from mmhandlers.processing.reading import Reader
from mmhandlers.processing.sizing import GridSizer


class GlmSizer(GridSizer):
    frames_per_image = 2


class GlmOcr(Family):
    name = "GLM-OCR"
    model_types = ("glm_ocr",)
    task = "ocr"
    sizer = GlmSizer
    reader = Reader(
        "Text Recognition:", "Table Recognition:", "Formula Recognition:", "请按下列JSON格式输出图中信息:"
    )
    has_fast_path = packs_tower = tested_with_media = True
    layer_form = LayerForm(
        ("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"),
        interleaved=True,
    )

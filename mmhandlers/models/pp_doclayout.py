"""PP-DocLayoutV3, the helper model that finds a page's regions. It is no family: it writes no text."""

LAYOUT_MODEL_TYPES = ("pp_doclayout_v3",)
USUAL_LAYOUT_MODEL = "PaddlePaddle/PP-DocLayoutV3_safetensors"

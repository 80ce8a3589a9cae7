"""The builds that the levers fit, and the settings that turn them all off."""

BUILDS = [
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "glm_ocr",
    "idefics3",
    "gemma3",
    "qwen3_5",
    "qwen2_audio",
    "projector",
    "qwen3_vl_embedding",
]
PLAIN = {"fast_path": False, "narrow_weights": False, "cache_mb": 0, "batch_size": 1}


def layers_of(handler, kind):
    return [layer for layer in handler._service.engine.model.network.modules() if type(layer) is kind]


def is_fast(handler):
    return handler._service.engine.model.decoder is not None

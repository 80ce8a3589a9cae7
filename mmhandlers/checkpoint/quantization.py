"""Quantise weights with bitsandbytes as they are loaded."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.strictness import loading
from mmhandlers.errors import StartupError

BYTES_PER_WEIGHT: dict[str | None, float] = {"int8": 1, "int4": 0.5}
# The encoders and the output layer are small, and lose the most.
NOT_QUANTIZED = [
    r"(.*\.)?(lm_head|proj_out|visual|vision_\w+|audio_tower|connector|multi_modal_projector)\b",
    r"embedding_proj_layer\b",
]


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if installed, without the code that it fetches from the Hub on some CPUs."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    # Told that there is no such kernel, it uses its own. Were `kernels` hidden, it would ask for an install.
    stand_in: Any = SimpleNamespace(get_kernel=lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None))
    real, sys.modules["kernels"] = sys.modules.get("kernels"), stand_in
    try:
        with loading("bitsandbytes"):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if real:
            sys.modules["kernels"] = real


def quantization_options(quantize: str | None, dtype: torch.dtype, files: ModelFiles) -> dict[str, Any]:
    """The arguments of from_pretrained for the setting `quantize`. Imports bitsandbytes before it would."""
    if quantize or "quantization_config" in files.text("config.json") or files.path("adapter_config.json"):
        import_bitsandbytes()
    if quantize is None:
        return {}
    if find_spec("bitsandbytes") is None:
        raise StartupError("MMHANDLERS_QUANTIZE needs the package bitsandbytes. Add it to requirements.txt.")
    config = transformers.BitsAndBytesConfig(
        load_in_8bit=quantize == "int8",
        load_in_4bit=quantize == "int4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=NOT_QUANTIZED,
    )
    return {"quantization_config": config}


def mend_odd_int4_layers(network: Any) -> None:
    """Keep from bitsandbytes' AVX-512 code the layers that it cannot pack, or that its 0.50 misreads."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, Linear4bit)}
    odd = {name: layer for name, layer in layers.items() if layer.in_features % layer.weight.blocksize}
    if odd or any(layer.out_features % 32 for layer in layers.values()):
        for layer in layers.values():
            layer.support_avx512bf16_for_cpu = False
    for name, layer in odd.items():
        state, wide = (
            layer.weight.quant_state,
            torch.nn.Linear(layer.in_features, layer.out_features, device="meta"),
        )
        state.shape = torch.Size([1, wide.weight.numel()])  # as one row, it is read right
        weight = dequantize_4bit(layer.weight.data, state).reshape(wide.weight.shape)
        wide.weight, wide.bias = torch.nn.Parameter(weight.to(network.dtype)), layer.bias
        network.set_submodule(name, wide)

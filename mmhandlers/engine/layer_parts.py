"""The parts of a transformers decoder layer, for the fused layers of a CPU and a GPU to be built from."""

from dataclasses import dataclass
from typing import Any

from torch import nn

# Tested to compute what the fused layers do.
FUSABLE_LAYERS = (
    "LlamaDecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen2VLDecoderLayer",
    "Qwen2_5_VLDecoderLayer",
    "Qwen3VLTextDecoderLayer",
    "GlmOcrTextDecoderLayer",
)


def can_fuse(layer: Any) -> bool:
    """Not with an adapter, nor quantised."""
    projections = [child for name, child in layer.named_modules() if name.endswith("_proj")]
    return type(layer).__name__ in FUSABLE_LAYERS and all(type(each) is nn.Linear for each in projections)


@dataclass(frozen=True)
class LayerParts:
    projections: list[list[nn.Linear]]  # q, k and v; out; gate and up; down
    norms: list[Any]  # before and after attention, before and after the MLP; only GLM has those after
    head_norms: list[Any]  # Qwen3's, of each query and key head
    activation: Any
    head_size: int
    scale: float
    interleaved: bool  # the rotary embedding pairs neighbours, not the two halves of a head

    @classmethod
    def of(cls, layer: Any) -> "LayerParts":
        attention, mlp = layer.self_attn, layer.mlp
        is_glm = hasattr(mlp, "gate_up_proj")
        after = [getattr(layer, name, None) for name in ("post_self_attn_layernorm", "post_mlp_layernorm")]
        return cls(
            projections=[
                [attention.q_proj, attention.k_proj, attention.v_proj],
                [attention.o_proj],
                [mlp.gate_up_proj] if is_glm else [mlp.gate_proj, mlp.up_proj],
                [mlp.down_proj],
            ],
            norms=[layer.input_layernorm, after[0], layer.post_attention_layernorm, after[1]],
            head_norms=[attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else [],
            activation=mlp.activation_fn if is_glm else mlp.act_fn,
            head_size=attention.head_dim,
            scale=attention.scaling,
            interleaved=is_glm,
        )

    @property
    def uses_silu(self) -> bool:
        return "SiLU" in type(self.activation).__name__

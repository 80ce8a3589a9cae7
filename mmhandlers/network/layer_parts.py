"""The parts of a transformers decoder layer, for the fused layers of a CPU and a GPU to be built from."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class LayerForm:
    """How a family's layer differs from Llama's. Joined projections and head norms are seen on the layer."""

    # Before and after attention, and before and after the MLP.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    interleaved: bool = False  # the rotary embedding pairs neighbours, not the two halves of a head


def can_fuse(layer: Any, form: LayerForm | None) -> bool:
    """Whether a fused layer computes the same: not with an adapter, quantised weights or a repo's code."""
    projections = [child for name, child in layer.named_modules() if name.endswith("_proj")]
    is_built_in = type(layer).__module__.startswith("transformers.")
    return bool(form) and is_built_in and all(type(each) is nn.Linear for each in projections)


@dataclass(frozen=True)
class LayerParts:
    projections: list[list[nn.Linear]]  # q, k and v; out; gate and up; down
    norms: list[Any]  # as in LayerForm
    head_norms: list[Any]  # Qwen3's, of each query and key head
    activation: Any
    head_size: int
    scale: float
    interleaved: bool

    @classmethod
    def of(cls, layer: Any, form: LayerForm) -> "LayerParts":
        attention, mlp = layer.self_attn, layer.mlp
        is_joined = hasattr(mlp, "gate_up_proj")
        return cls(
            projections=[
                [attention.q_proj, attention.k_proj, attention.v_proj],
                [attention.o_proj],
                [mlp.gate_up_proj] if is_joined else [mlp.gate_proj, mlp.up_proj],
                [mlp.down_proj],
            ],
            norms=[name and getattr(layer, name) for name in form.norms],
            head_norms=[attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else [],
            activation=mlp.activation_fn if is_joined else mlp.act_fn,
            head_size=attention.head_dim,
            scale=attention.scaling,
            interleaved=form.interleaved,
        )

    @property
    def uses_silu(self) -> bool:
        return "SiLU" in type(self.activation).__name__

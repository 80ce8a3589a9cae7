"""The parts of a transformers decoder layer, for the fused layers of a CPU and a GPU to be built from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from mmhandlers.network.linear_attention import projections_of


@dataclass(frozen=True)
class LayerForm:
    """How a family's layer differs from Llama's. Joined projections and head norms are seen on the layer."""

    # Before and after attention, and before and after the MLP.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    interleaved: bool = False  # the rotary embedding pairs neighbours, not the two halves of a head
    norms_add_one: bool = False  # a norm scales by 1 + weight
    gates_attention: bool = False  # each query head is followed by a gate for its output


class Norm(NamedTuple):
    weight: torch.Tensor
    epsilon: float

    @classmethod
    def of(cls, module: Any, form: LayerForm) -> "Norm":
        weight = module.weight.detach()
        epsilon = getattr(module, "variance_epsilon", None) or module.eps
        return cls(weight.float() + 1 if form.norms_add_one else weight, epsilon)


def can_fuse(layer: Any, form: LayerForm | None) -> bool:
    """Whether a fused layer computes the same: not with experts, an adapter, quantising or a repo's code."""
    if form is None or not type(layer).__module__.startswith("transformers."):
        return False
    children = {name for name, _ in layer.named_children()} - {"self_attn", "linear_attn"}
    if children != {"mlp", *filter(None, form.norms)} or not hasattr(layer.mlp, "down_proj"):
        return False
    # This scales queries only far into a prompt, where the start-up check would not see it.
    if hasattr(layer, "self_attn") and layer.self_attn.config.rope_parameters.get("llama_4_scaling_beta"):
        return False
    return all(type(each) is nn.Linear for group in LayerParts.of(layer, form).projections for each in group)


@dataclass(frozen=True)
class LayerParts:
    projections: list[list[nn.Linear]]  # into attention; out of it; gate and up; down
    norms: list[Norm | None]  # as in LayerForm
    head_norms: list[Norm]  # of each query and key head
    activation: Any

    @classmethod
    def of(cls, layer: Any, form: LayerForm) -> "LayerParts":
        mlp, attention = layer.mlp, getattr(layer, "self_attn", None)
        if attention:
            around = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
        else:
            around = [projections_of(layer.linear_attn), [layer.linear_attn.out_proj]]
        is_joined = hasattr(mlp, "gate_up_proj")
        gate_up = [mlp.gate_up_proj] if is_joined else [mlp.gate_proj, mlp.up_proj]
        head_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        return cls(
            projections=[*around, gate_up, [mlp.down_proj]],
            norms=[Norm.of(getattr(layer, name), form) if name else None for name in form.norms],
            head_norms=[Norm.of(each, form) for each in head_norms],
            activation=mlp.activation_fn if is_joined else mlp.act_fn,
        )


def split_gates(heads: torch.Tensor, key_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Part [..., heads, size] of gated attention into query, key and value heads, and the opened gates."""
    paired, others = heads.split([heads.shape[-2] - 2 * key_heads, 2 * key_heads], -2)
    return torch.cat([paired[..., 0::2, :], others], -2), paired[..., 1::2, :].sigmoid()

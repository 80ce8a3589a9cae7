"""A decoder layer in few operations, for a CPU.

Every product flushes the processor's caches, so each small operation between two of them runs cold.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mmhandlers.engine.cpu.attention import Decode, Prefill
from mmhandlers.engine.cpu.fp16_linear import Fp16Linear

# Tested to compute what FusedLayer does.
FITTING_LAYERS = (
    "LlamaDecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen2VLDecoderLayer",
    "Qwen2_5_VLDecoderLayer",
    "Qwen3VLTextDecoderLayer",
    "GlmOcrTextDecoderLayer",
)

Step = Callable[[torch.Tensor], torch.Tensor]


def can_fuse(layer: Any) -> bool:
    """Not with an adapter, nor quantised."""
    projections = [child for name, child in layer.named_modules() if name.endswith("_proj")]
    return type(layer).__name__ in FITTING_LAYERS and all(type(each) is nn.Linear for each in projections)


class FusedLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.index, self.scale, self.size = attention.layer_idx, attention.scaling, attention.head_dim
        self.heads = [each.out_features // self.size for each in (attention.q_proj, attention.k_proj)]
        is_glm = hasattr(mlp, "gate_up_proj")
        groups = (
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.o_proj],
            [mlp.gate_up_proj] if is_glm else [mlp.gate_proj, mlp.up_proj],
            [mlp.down_proj],
        )
        self.linears = nn.ModuleList(Fp16Linear(*group) for group in groups)
        # Bound methods, since calling a module costs as much as a small operation.
        self.qkv, self.out, self.gate_up, self.down = (each.forward for each in self.linears)
        self.activate = (mlp.activation_fn if is_glm else mlp.act_fn).forward
        self.before_attention = _norm(layer.input_layernorm)
        self.before_mlp = _norm(layer.post_attention_layernorm)
        self.after_attention = _norm(layer.post_self_attn_layernorm) if is_glm else _unchanged
        self.after_mlp = _norm(layer.post_mlp_layernorm) if is_glm else _unchanged
        self.norm_heads = _head_norm(attention, self.heads)
        self.quarter_turn = _quarter_turn(layer, self.size)

    def forward(
        self,
        hidden: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        plan: Prefill | Decode,
        **_: Any,
    ) -> torch.Tensor:
        """[batch, tokens, width] in and out."""
        batch, tokens, _width = hidden.shape
        cos, sin = position_embeddings
        heads = self.qkv(self.before_attention(hidden)).view(batch, tokens, -1, self.size)
        turning, value = heads.split_with_sizes([sum(self.heads), self.heads[1]], 2)
        turning = self.norm_heads(turning)
        turned = (turning @ self.quarter_turn).mul_(sin.unsqueeze(2)).addcmul_(turning, cos.unsqueeze(2))
        query, key = turned.transpose(1, 2).split_with_sizes(self.heads, 1)
        attended = plan.attend(self.index, query, key, value.transpose(1, 2), self.scale)
        hidden = self.after_attention(self.out(attended.flatten(2))).add_(hidden)
        gate, up = self.gate_up(self.before_mlp(hidden)).chunk(2, dim=-1)
        return self.after_mlp(self.down(self.activate(gate).mul_(up))).add_(hidden)


def _unchanged(hidden: torch.Tensor) -> torch.Tensor:
    return hidden


def _norm(module: Any, weight: torch.Tensor | None = None) -> Step:
    """RMSNorm, as x * w * sqrt(n) / hypot(|x|, sqrt(n * epsilon))."""
    weight = (module.weight if weight is None else weight).detach()
    width = weight.shape[-1]
    gain, floor = weight * width**0.5, weight.new_tensor((width * module.variance_epsilon) ** 0.5)
    return lambda hidden: (hidden * gain).div_(
        torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(floor)
    )


def _head_norm(attention: Any, heads: list[int]) -> Step:
    """Qwen3 normalises each query and key head."""
    if not hasattr(attention, "q_norm"):
        return _unchanged
    weights = [attention.q_norm.weight.expand(heads[0], -1), attention.k_norm.weight.expand(heads[1], -1)]
    return _norm(attention.q_norm, torch.cat(weights))


def _quarter_turn(layer: Any, size: int) -> torch.Tensor:
    """The family's own rotary embedding at 90 degrees, as a matrix. Each pairs a head's values its way."""
    family: Any = inspect.getmodule(type(layer))
    axes = torch.eye(size)[None, None]
    return family.apply_rotary_pos_emb(axes, axes, torch.zeros(1, 1, size), torch.ones(1, 1, size))[0][0, 0]

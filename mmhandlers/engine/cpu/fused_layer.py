"""A decoder layer in few operations, for a CPU.

Every product flushes the processor's caches, so each small operation between two of them runs cold.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mmhandlers.engine.attention.plan import Plan
from mmhandlers.engine.cpu.fp16_linear import Fp16Linear
from mmhandlers.network.layer_parts import LayerForm, LayerParts

Operation = Callable[[torch.Tensor], torch.Tensor]


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, form: LayerForm) -> None:
        super().__init__()
        parts = LayerParts.of(layer, form)
        self.index, self.scale, self.size = layer.self_attn.layer_idx, parts.scale, parts.head_size
        self.heads = [each.out_features // self.size for each in parts.projections[0][:2]]
        self.linears = nn.ModuleList(Fp16Linear(*group) for group in parts.projections)
        # Bound methods, since calling a module costs as much as a small operation.
        self.qkv, self.out, self.gate_up, self.down = (each.forward for each in self.linears)
        self.activate = parts.activation.forward
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            _norm(norm) if norm else _unchanged for norm in parts.norms
        )
        self.norm_heads = _head_norm(parts.head_norms, self.heads)
        self.quarter_turn = _quarter_turn(layer, self.size)

    def forward(
        self,
        hidden: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        plan: Plan,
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


def _norm(module: Any, weight: torch.Tensor | None = None) -> Operation:
    """RMSNorm, as x * w * sqrt(n) / hypot(|x|, sqrt(n * epsilon))."""
    weight = (module.weight if weight is None else weight).detach()
    width = weight.shape[-1]
    gain, floor = weight * width**0.5, weight.new_tensor((width * module.variance_epsilon) ** 0.5)
    return lambda hidden: (hidden * gain).div_(
        torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(floor)
    )


def _head_norm(norms: list[Any], heads: list[int]) -> Operation:
    if not norms:
        return _unchanged
    return _norm(
        norms[0], torch.cat([norm.weight.expand(count, -1) for norm, count in zip(norms, heads, strict=True)])
    )


def _quarter_turn(layer: Any, size: int) -> torch.Tensor:
    """The family's own rotary embedding at 90 degrees, as a matrix. Each pairs a head's values its way."""
    family: Any = inspect.getmodule(type(layer))
    axes = torch.eye(size)[None, None]
    return family.apply_rotary_pos_emb(axes, axes, torch.zeros(1, 1, size), torch.ones(1, 1, size))[0][0, 0]

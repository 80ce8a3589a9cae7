"""A decoder layer in few operations, for a CPU.

Every product flushes the processor's caches, so each small operation between two of them runs cold.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from mmhandlers.engine.attention.plan import Plan
from mmhandlers.engine.cpu.fp16_linear import Fp16Linear
from mmhandlers.network.decoder import Decoder
from mmhandlers.network.layer_parts import LayerParts, Norm, split_gates

Operation = Callable[[torch.Tensor], torch.Tensor]
Rotation = tuple[torch.Tensor, torch.Tensor]


class FusedLayer(nn.Module):
    def __init__(self, decoder: Decoder, index: int) -> None:
        super().__init__()
        layer = decoder.text.layers[index]
        parts = LayerParts.of(layer, decoder.layer_form)
        self.linears = nn.ModuleList(Fp16Linear(*group) for group in parts.projections)
        # Bound methods, since calling a module costs as much as a small operation.
        self.qkv, self.out, self.gate_up, self.down = (each.forward for each in self.linears)
        self.activate = parts.activation.forward
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            _norm(*norm) if norm else _unchanged for norm in parts.norms
        )
        self.linear_attention = decoder.linear_attentions.get(index)
        if not self.linear_attention:
            self.attend = _Attention(decoder, index, parts.head_norms).forward

    def forward(
        self, hidden: torch.Tensor, position_embeddings: Rotation, plan: Plan, **_: Any
    ) -> torch.Tensor:
        """[batch, tokens, width] in and out."""
        heads = self.qkv(self.before_attention(hidden))
        if self.linear_attention:
            attended = self.linear_attention.mix([heads.flatten(0, 1)], plan).unflatten(0, heads.shape[:2])
        else:
            attended = self.attend(heads, *position_embeddings, plan)
        hidden = self.after_attention(self.out(attended)).add_(hidden)
        gate, up = self.gate_up(self.before_mlp(hidden)).chunk(2, dim=-1)
        return self.after_mlp(self.down(self.activate(gate).mul_(up))).add_(hidden)


class _Attention:
    """What lies between a layer's projections."""

    def __init__(self, decoder: Decoder, index: int, norms: list[Norm]) -> None:
        layer = decoder.text.layers[index]
        _, key_heads, self.size = decoder.state_shape
        self.heads = [decoder.text.config.num_attention_heads, key_heads]
        self.index, self.scale = decoder.kv_layers[index], layer.self_attn.scaling
        self.is_gated = decoder.layer_form.gates_attention
        weights = [norm.weight.expand(count, -1) for norm, count in zip(norms, self.heads, strict=False)]
        self.norm = _norm(torch.cat(weights), norms[0].epsilon) if norms else _unchanged
        self.module: Any = inspect.getmodule(type(layer))
        self.quarter_turn: torch.Tensor | None = None

    def forward(self, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, plan: Plan) -> torch.Tensor:
        heads, gates = heads.unflatten(2, (-1, self.size)), None
        if self.is_gated:
            heads, gates = split_gates(heads, self.heads[1])
        turning, value = heads.split_with_sizes([sum(self.heads), self.heads[1]], 2)
        turning = self.norm(turning)
        if self.quarter_turn is None:
            self.quarter_turn = self._quarter_turn(cos.shape[-1])
        if still := self.size - cos.shape[-1]:  # only the front of a head turns
            cos, sin = pad(cos, (0, still), value=1), pad(sin, (0, still))
        turned = (turning @ self.quarter_turn).mul_(sin.unsqueeze(2)).addcmul_(turning, cos.unsqueeze(2))
        query, key = turned.transpose(1, 2).split_with_sizes(self.heads, 1)
        attended = plan.attend(self.index, query, key, value.transpose(1, 2), self.scale)
        return (attended if gates is None else gates.mul_(attended)).flatten(2)

    def _quarter_turn(self, turned: int) -> torch.Tensor:
        """The family's own rotary embedding at 90 degrees, as a matrix. Each pairs values its own way."""
        axes, zeros = torch.eye(self.size)[None, None], torch.zeros(1, 1, turned)
        return self.module.apply_rotary_pos_emb(axes, axes, zeros, zeros + 1)[0][0, 0]


def _unchanged(hidden: torch.Tensor) -> torch.Tensor:
    return hidden


def _norm(weight: torch.Tensor, epsilon: float) -> Operation:
    """RMSNorm, as x * w * sqrt(n) / hypot(|x|, sqrt(n * epsilon))."""
    width = weight.shape[-1]
    gain, floor = weight * width**0.5, weight.new_tensor((width * epsilon) ** 0.5)
    return lambda hidden: (hidden * gain).div_(
        torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(floor)
    )

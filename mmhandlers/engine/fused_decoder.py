"""A GPU's text decoder in ten calls a layer. At small batches each kernel costs more than its arithmetic."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from mmhandlers.engine.attention.paged import PagedPlan
from mmhandlers.engine.kernels.table import Kernels
from mmhandlers.network.decoder import Decoder
from mmhandlers.network.layer_parts import LayerParts

Projection = list[tuple[torch.Tensor, torch.Tensor | None]]  # weights and biases that read the same input


class FusedDecoder:
    """Shares its weights with transformers' layers, which go on working."""

    def __init__(self, decoder: Decoder, spare_bytes: int) -> None:
        """Joins weights only as far as `spare_bytes` holds their copies.

        They were loaded into one large block, which torch cannot give back to the card in part.
        """
        self.text = decoder.text
        parts = [LayerParts.of(layer, decoder.layer_form) for layer in self.text.layers]
        qkv, _, gate_up, _ = (
            len(parts) * sum(each.weight.nbytes for each in group) for group in parts[0].projections
        )
        self.layers = [_Layer(each, qkv <= spare_bytes, qkv + gate_up <= spare_bytes) for each in parts]

    def run(self, inputs: torch.Tensor, positions: torch.Tensor, plan: PagedPlan) -> torch.Tensor:
        """As `Decoder.run`, for a batch of one."""
        add_rms_norm, (update, *deep) = plan.kernels.add_rms_norm, inputs[:, 0]
        cos, sin = (each[0].contiguous() for each in self.text.rotary_emb(inputs[0], positions))
        residual, update_weight = None, None
        for index, layer in enumerate(self.layers):
            hidden, residual = add_rms_norm(
                update, residual, layer.before_attention, update_weight, layer.epsilon
            )
            update = layer.attend(hidden, cos, sin, plan, index)
            hidden, residual = add_rms_norm(
                update, residual, layer.before_mlp, layer.after_attention, layer.epsilon
            )
            update, update_weight = layer.mlp(hidden, plan.kernels), layer.after_mlp
            if index < len(deep):
                residual += deep[index]
        norm = self.text.norm
        return add_rms_norm(update, residual, norm.weight, update_weight, norm.variance_epsilon)[0][None]


class _Layer:
    def __init__(self, parts: LayerParts, joins_qkv: bool, joins_gate_up: bool) -> None:
        self.qkv, (self.out,), self.gate_up, (self.down,) = map(
            _projection, parts.projections, (joins_qkv, False, joins_gate_up, False)
        )
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            norm and norm.weight for norm in parts.norms
        )
        self.epsilon = parts.norms[0].variance_epsilon
        self.head_weights = (
            torch.stack([each.weight for each in parts.head_norms]) if parts.head_norms else None
        )
        self.head_size, self.scale, self.interleaved = parts.head_size, parts.scale, parts.interleaved

    def attend(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, plan: PagedPlan, index: int
    ) -> torch.Tensor:
        outputs = [linear(hidden, *each) for each in self.qkv]
        heads = (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).unflatten(1, (-1, self.head_size))
        query = plan.kernels.rotate_and_store(
            heads, cos, sin, plan.pool[index], plan.slots, self.head_weights, self.epsilon, self.interleaved
        )
        return linear(plan.read(index, query, self.scale).flatten(1), *self.out)

    def mlp(self, hidden: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        outputs = [linear(hidden, *each) for each in self.gate_up]
        gate, up = outputs if len(outputs) > 1 else outputs[0].chunk(2, 1)
        return linear(kernels.silu_and_multiply(gate, up), *self.down)


def _projection(layers: list[nn.Linear], joins: bool) -> Projection:
    if not joins or len(layers) == 1:
        return [(layer.weight, layer.bias) for layer in layers]
    biases = None if layers[0].bias is None else _join([layer.bias for layer in layers])
    return [(_join([layer.weight for layer in layers]), biases)]


@torch.inference_mode(False)
@torch.no_grad()
def _join(parameters: list[Any]) -> torch.Tensor:
    """The parameters end to end. Each becomes a view of the whole."""
    whole = torch.cat(parameters)
    for parameter, part in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    return whole

"""A GPU's text decoder in ten calls a layer. At small batches each kernel costs more than its arithmetic."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from mmhandlers.engine.attention.paged import PagedPlan
from mmhandlers.engine.kernels.table import Kernels
from mmhandlers.network.decoder import Decoder
from mmhandlers.network.layer_parts import LayerParts, Norm, split_gates

Projection = list[tuple[torch.Tensor, torch.Tensor | None]]  # weights and biases that read the same input


class FusedDecoder:
    """Shares its weights with transformers' layers, which go on working."""

    def __init__(self, decoder: Decoder, spare_bytes: int) -> None:
        """Join weights as far as `spare_bytes` holds their copies.

        They were loaded into one large block, which torch cannot give back to the card in part.
        """
        self.decoder = decoder
        parts = [LayerParts.of(layer, decoder.layer_form) for layer in decoder.text.layers]
        qkv, gate_up = (
            sum(each.weight.nbytes for own in parts for each in own.projections[group]) for group in (0, 2)
        )
        self.layers = [
            _Layer(decoder, index, own, qkv <= spare_bytes, qkv + gate_up <= spare_bytes)
            for index, own in enumerate(parts)
        ]
        self.norm = Norm.of(decoder.text.norm, decoder.layer_form)

    def run(self, inputs: torch.Tensor, positions: torch.Tensor, plan: PagedPlan) -> torch.Tensor:
        """Run as `Decoder.run` does, for a batch of one."""
        add_rms_norm, (update, *deep) = plan.kernels.add_rms_norm, inputs[:, 0]
        rotations = self.decoder.rotations(inputs[0], positions)
        residual, update_weight = None, None
        for index, layer in enumerate(self.layers):
            hidden, residual = add_rms_norm(
                update, residual, layer.before_attention, update_weight, layer.epsilon
            )
            cos, sin = rotations[index]
            update = layer.attend(hidden, cos, sin, plan)
            hidden, residual = add_rms_norm(
                update, residual, layer.before_mlp, layer.after_attention, layer.epsilon
            )
            update, update_weight = layer.mlp(hidden, plan.kernels), layer.after_mlp
            if index < len(deep):
                residual += deep[index]
        return add_rms_norm(update, residual, self.norm.weight, update_weight, self.norm.epsilon)[0][None]


class _Layer:
    def __init__(
        self, decoder: Decoder, index: int, parts: LayerParts, joins_qkv: bool, joins_gate_up: bool
    ) -> None:
        self.qkv, (self.out,), self.gate_up, (self.down,) = map(
            _projection, parts.projections, (joins_qkv, False, joins_gate_up, False)
        )
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            norm.weight if norm else None for norm in parts.norms
        )
        self.epsilon = next(filter(None, parts.norms)).epsilon
        self.head_weights = (
            torch.stack([each.weight for each in parts.head_norms]) if parts.head_norms else None
        )
        self.activation = None if "SiLU" in type(parts.activation).__name__ else parts.activation
        self.form, self.linear_attention = decoder.layer_form, decoder.linear_attentions.get(index)
        if not self.linear_attention:
            self.index, self.scale = decoder.kv_layers[index], decoder.text.layers[index].self_attn.scaling

    def attend(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, plan: PagedPlan
    ) -> torch.Tensor:
        outputs = [linear(hidden, *each) for each in self.qkv]
        if self.linear_attention:
            return linear(self.linear_attention.mix(outputs, plan), *self.out)
        states, gates = plan.pool[self.index], None
        heads = (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).unflatten(
            1, (-1, states.shape[3])
        )
        if self.form.gates_attention:
            heads, gates = split_gates(heads, states.shape[2])
        query = plan.kernels.rotate_and_store(
            heads, cos, sin, states, plan.slots, self.head_weights, self.epsilon, self.form.interleaved
        )
        attended = plan.read(self.index, query, self.scale)
        return linear((attended if gates is None else attended * gates).flatten(1), *self.out)

    def mlp(self, hidden: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        outputs = [linear(hidden, *each) for each in self.gate_up]
        gate, up = outputs if len(outputs) > 1 else outputs[0].chunk(2, 1)
        product = self.activation(gate) * up if self.activation else kernels.silu_and_multiply(gate, up)
        return linear(product, *self.down)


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

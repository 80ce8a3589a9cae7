"""A network whose decoder attends to a window of sound, taken apart for the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from mmhandlers.network.model import Model
from mmhandlers.processing.builder import PromptBuilder

if TYPE_CHECKING:
    from mmhandlers.models.family import Family

# Given a layer's number and its queries, keys and values of [rows, heads, tokens, size].
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Marks:
    """The tokens that frame a transcript. Text comes before `end`, and the times come last of all."""

    start: int
    end: int
    no_speech: int
    no_times: int  # the first time follows it
    languages: dict[int, str]  # their codes; none in an English-only model
    suppressed: tuple[int, ...]
    never_first: tuple[int, ...]


class EncoderDecoder(Model):
    """Calls the network's own linear layers, so adapters, quantising and packed weights all hold."""

    def __init__(self, builder: PromptBuilder, network: Any, family: "Family", marks: Marks) -> None:
        super().__init__(builder, network, family)
        self.marks = marks
        self.text, config = network.get_decoder(), network.config
        self.layers, self.heads = config.decoder_layers, config.decoder_attention_heads
        self.size = config.d_model // self.heads
        self.frames, self.positions = config.max_source_positions, config.max_target_positions
        # The heads that follow the speech. A fine-tune may name none, or those of a deeper network.
        named = getattr(builder.defaults, "alignment_heads", None)
        if not named or any(layer >= self.layers or head >= self.heads for layer, head in named):
            named = [
                (layer, head) for layer in range(self.layers // 2, self.layers) for head in range(self.heads)
            ]
        self.alignment_heads: list[tuple[int, int]] = sorted(map(tuple, named))

    def hear(self, spectra: torch.Tensor) -> torch.Tensor:
        """Encode windows into [windows, frames, width]."""
        return self.network.get_encoder()(**self.place({"input_features": spectra})).last_hidden_state

    def project(self, layer: int, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Give the keys and values of encoded windows for one layer, each [windows, heads, frames, size]."""
        attention = self.text.layers[layer].encoder_attn
        return self._split(attention.k_proj(features)), self._split(attention.v_proj(features))

    def run(
        self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend, sound: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the decoder on [rows, tokens], with the windows' keys and values in [layers, 2, rows, ...].

        It gives the final hidden states, and the alignment heads' queries: [rows, heads, tokens, size].
        """
        hidden = self.text.embed_tokens(tokens) + self.text.embed_positions.weight[positions]
        queries = []
        for index, layer in enumerate(self.text.layers):
            own, cross = layer.self_attn, layer.encoder_attn
            normed = layer.self_attn_layer_norm(hidden)
            heads = (self._split(each(normed)) for each in (own.q_proj, own.k_proj, own.v_proj))
            hidden = hidden + own.out_proj(_joined(attend(index, *heads)))
            queries.append(self._split(cross.q_proj(layer.encoder_attn_layer_norm(hidden))))
            hidden = hidden + cross.out_proj(
                _joined(scaled_dot_product_attention(queries[-1], *sound[index]))
            )
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        return self.text.layer_norm(hidden), self.aligning(queries, dim=1)

    def aligning(self, layers: Any, dim: int) -> torch.Tensor:
        """Pick the alignment heads from each layer's tensor, which has its heads on `dim`."""
        return torch.stack([layers[layer].select(dim, head) for layer, head in self.alignment_heads], dim)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.network.proj_out(hidden)

    def _split(self, states: torch.Tensor) -> torch.Tensor:
        return states.unflatten(2, (self.heads, self.size)).transpose(1, 2)


def _joined(heads: torch.Tensor) -> torch.Tensor:
    return heads.transpose(1, 2).flatten(2)

"""A network seen as media encoders in front of a text decoder. It stays transformers' own code."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import AttentionInterface

from mmhandlers.network.linear_attention import LinearAttention
from mmhandlers.network.overrides import configured, replaced
from mmhandlers.processing.positions import Medium, Positions, place_media, token_name

if TYPE_CHECKING:
    from mmhandlers.models.family import Family

FIXED_ROPES = ("default", "mrope", "linear", "llama3", "yarn")  # the others depend on the longest row
# Settings of a generation config that only generate() applies.
GENERATE_ONLY = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
)
PLANNED_ATTENTION = "mmhandlers_plan"
GRID_INPUTS = ("mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts")
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
NO_WINDOW = 2**30  # tokens
# Up to so many tokens, each gets a copy of its experts' weights. That is quick, and reads nothing back.
FEW_FOR_EXPERTS = 8


def suits_fast_path(network: Any, family: "Family") -> bool:
    """Whether the engine can run this checkpoint of the family as generate() would."""
    text = network.config.get_text_config()
    return (
        family.has_fast_path
        and (not family.backbones or text.model_type in family.backbones)
        and set(_layer_kinds(text)) <= set(family.layer_kinds)
        and all(
            text.rope_parameters.get(kind, text.rope_parameters).get("rope_type", "default") in FIXED_ROPES
            for kind in _layer_kinds(text)
        )
        and not any(
            getattr(getattr(network, "generation_config", None), name, None) for name in GENERATE_ONLY
        )
        and len({weight.device for weight in network.parameters()}) == 1
    )


def _layer_kinds(config: Any) -> list[str]:
    usual = SLIDING if getattr(config, "sliding_window", None) else FULL
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def _attend_by_plan(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **named: Any
) -> tuple[torch.Tensor, None]:
    layer = named["kv_layers"][module.layer_idx]
    return named["plan"].attend(layer, query, key, value, named["scaling"]), None


AttentionInterface.register(PLANNED_ATTENTION, _attend_by_plan)


class _Reached(Exception):
    """Carries the text decoder's arguments out of a forward pass that was wanted only for its encoders."""


class Decoder:
    def __init__(
        self, network: Any, place: Callable[[dict[str, Any]], dict[str, Any]], family: "Family"
    ) -> None:
        self.family = family
        self.network = network
        self.place = place
        self.base = network.base_model
        self.text = getattr(self.base, "language_model", None) or getattr(self.base, "text_model", self.base)
        self.embed = self.text.get_input_embeddings()
        self.has_3d_positions = hasattr(self.base, "get_rope_index")
        self.layer_form: Any = family.layer_form
        config = self.text.config
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.layer_kinds = kinds = _layer_kinds(config)
        # Each cache numbers the layers that it serves.
        attending, linear = (
            [at for at, kind in enumerate(kinds) if (kind == LINEAR) == is_linear]
            for is_linear in (False, True)
        )
        self.kv_layers = {layer: index for index, layer in enumerate(attending)}
        self.linear_attentions = {
            layer: LinearAttention(self.text.layers[layer].linear_attn, index)
            for index, layer in enumerate(linear)
        }
        self.windows = [config.sliding_window if kinds[at] == SLIDING else NO_WINDOW for at in attending]
        self.state_shape = (len(attending), config.num_key_value_heads, head)
        self.has_experts = any(hasattr(layer.mlp, "experts") for layer in self.text.layers)

    def positions_of(self, inputs: dict[str, Any]) -> Positions:
        """Place a prompt's tokens and media. It touches no weights, so it may run on any thread."""
        ids, media = inputs["input_ids"][0], self.media_of(inputs)
        positions = torch.arange(len(ids))
        if self.has_3d_positions and media:
            # Every row carries its own positions, so the network's shared rope_deltas is never used.
            grids = {name: inputs[name].clone() for name in GRID_INPUTS if name in inputs}
            positions = self.base.get_rope_index(input_ids=ids[None], **grids)[0][:, 0]
        elif self.has_3d_positions:
            positions = positions.expand(3, -1)
        return Positions.of(ids, positions, media)

    def media_of(self, inputs: dict[str, Any]) -> list[Medium]:
        return place_media(inputs, self.family.split_media(inputs, self.base), self.base.config)

    def features(self, inputs: dict[str, Any], counts: Sequence[int]) -> Sequence[torch.Tensor]:
        """Encode a batch of media, each into [1 + depth, tokens, width].

        The first slice is its input embeddings. Qwen3-VL adds the others to its first `depth` layers.
        """
        if (encoded := self.family.encode_media(inputs, counts, self)) is not None:
            return encoded[None].split(list(counts), dim=1)
        ids = torch.full((1, sum(counts)), getattr(self.base.config, token_name(inputs)))
        stand_ins = {"input_ids": ids, "position_ids": torch.zeros_like(ids)}

        def stop(module: Any, arguments: Any, named: dict[str, Any]) -> None:
            if "plan" not in named:  # else it is another's pass, run while the encoder pauses
                deep = named.get("deepstack_visual_embeds") or ()
                raise _Reached(torch.stack([named["inputs_embeds"][0], *deep]))

        with self.text.register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self.base(**self.place(inputs | stand_ins), use_cache=False)
            except _Reached as reached:
                return reached.args[0].split(list(counts), dim=1)
        raise RuntimeError("the network never called its text decoder")

    def run(self, inputs: torch.Tensor, positions: torch.Tensor, plan: Any) -> torch.Tensor:
        """Final hidden states for `inputs` of [1 + depth, batch, tokens, width], attending by `plan`."""
        config, layers = self.text.config, self.text.layers
        with ExitStack() as changes:
            change = changes.enter_context
            change(configured(config, "_attn_implementation", PLANNED_ATTENTION))
            if self.has_experts and inputs.is_cuda and inputs.shape[1:3].numel() <= FEW_FOR_EXPERTS:
                change(configured(config, "_experts_implementation", "batched_mm"))
            # Zeros where there is no medium. Qwen3-VL's own way needs a mask, and reads it back from the GPU.
            for layer, deep in zip(layers, inputs[1:], strict=False):
                change(layer.register_forward_hook(lambda _layer, _inputs, hidden, deep=deep: hidden + deep))
            for index, attention in self.linear_attentions.items():
                if module := getattr(layers[index], "linear_attn", None):  # a fused layer has none
                    change(replaced(module, forward=partial(attention.forward, module)))
            planned = {"plan": plan, "kv_layers": self.kv_layers}
            output = self.text(inputs_embeds=inputs[0], position_ids=positions, use_cache=False, **planned)
        return output.last_hidden_state

    def rotations(self, like: torch.Tensor, positions: torch.Tensor) -> list[list[torch.Tensor]]:
        """Each layer's cosines and sines, [tokens, size], for a batch of one."""
        rotary, bases = self.text.rotary_emb, self.text.config.rope_parameters
        kinds = [(kind,) if kind in bases else () for kind in self.layer_kinds]
        pairs = {
            kind: [each[0].contiguous() for each in rotary(like, positions, *kind)] for kind in set(kinds)
        }
        return [pairs[kind] for kind in kinds]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.network.lm_head(hidden)

"""A network seen as media encoders in front of a text decoder. It stays transformers' own code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from transformers import AttentionInterface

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


def suits_fast_path(network: Any, family: "Family") -> bool:
    text = network.config.get_text_config()
    return (
        family.has_fast_path
        and (not family.backbones or text.model_type in family.backbones)
        and set(getattr(text, "layer_types", None) or ()) <= {"full_attention"}
        and not getattr(text, "sliding_window", None)
        and text.rope_parameters.get("rope_type", "default") in FIXED_ROPES
        and not any(
            getattr(getattr(network, "generation_config", None), name, None) for name in GENERATE_ONLY
        )
        and len({weight.device for weight in network.parameters()}) == 1
    )


def _attend_by_plan(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **named: Any
) -> tuple[torch.Tensor, None]:
    return named["plan"].attend(module.layer_idx, query, key, value, named["scaling"]), None


AttentionInterface.register(PLANNED_ATTENTION, _attend_by_plan)


@contextmanager
def configured(config: Any, name: str, value: str) -> Iterator[None]:
    """Change an entry that transformers reads at each call."""
    usual = getattr(config, name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, usual)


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
        self.state_shape = (config.num_hidden_layers, config.num_key_value_heads, head)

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
        # Zeros where there is no medium. Qwen3-VL's own way needs a mask, and reads it back from the GPU.
        hooks = [
            layer.register_forward_hook(lambda _layer, _inputs, hidden, deep=deep: hidden + deep)
            for layer, deep in zip(self.text.layers, inputs[1:], strict=False)
        ]
        try:
            with configured(self.text.config, "_attn_implementation", PLANNED_ATTENTION):
                output = self.text(
                    inputs_embeds=inputs[0], position_ids=positions, use_cache=False, plan=plan
                )
        finally:
            for hook in hooks:
                hook.remove()
        return output.last_hidden_state

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.network.lm_head(hidden)

"""Transcribers with a text decoder, in the layouts of their published repos."""

import base64
import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as tf

from tests.inputs import edit_json
from tests.tiny import layouts
from tests.tiny.parts import (
    COUNTER,
    GROUPS,
    HIDDEN,
    QWEN_TOKENS,
    WRITERS,
    make_tokenizer,
    randomise,
    text_config,
    wire_counter,
)

# Like the published one, it writes no text of a user's, and has a system turn even when that is empty.
QWEN_TEMPLATE = (
    "<|im_start|>system\n{% for turn in messages if turn.role == 'system' %}"
    "{{ turn.content | map(attribute='text') | join }}{% endfor %}<|im_end|>\n<|im_start|>user\n"
    "{% for turn in messages %}{% for part in turn.content if part.type == 'audio' %}"
    "<|audio_start|><|audio_pad|><|audio_end|>{% endfor %}{% endfor %}<|im_end|>\n"
    "{% for turn in messages if turn.role == 'assistant' %}"
    "<|im_start|>assistant\n{{ turn.content | map(attribute='text') | join }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_OPENING = [["Ċ"], ["language"], [" English", " German"], ["<asr_text>"]]  # each leads to the next
TEKKEN_MARKS = {
    **dict(
        enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"])
    ),
    **dict(
        enumerate(["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"], 7)
    ),
    **dict(enumerate(["[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]"], 13)),
    **{18: "[/SYSTEM_PROMPT]", 19: "[TOOL_CONTENT]", 24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"},
}
TEKKEN_SPECIAL = 40


def qwen3_asr(out: Path) -> None:
    """It opens with `language English<asr_text>`, or German, unless the prompt has done so."""
    named = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>"}
    named |= {"audio_eos_token": "<|audio_end|>"}
    tokenizer = make_tokenizer([*QWEN_TOKENS, *named.values()], "<|im_end|>", **named)
    tokenizer.add_tokens([token for step in QWEN_OPENING[1:] for token in step])
    stops = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    config = tf.Qwen3ASRConfig(
        text_config={**text_config(tokenizer), "head_dim": 32, "max_position_embeddings": 65536},
        audio_config=dict(
            d_model=32, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=64,
            downsample_hidden_size=4, output_dim=HIDDEN,
        ),
        audio_token_id=tokenizer.audio_token_id, eos_token_id=stops, pad_token_id=stops[1],
        tie_word_embeddings=False,  # the real ones are tied, but the counter needs its own output layer
    )  # fmt: skip
    model = tf.Qwen3ASRForConditionalGeneration(config)
    randomise(model)
    wire_counter(model, tokenizer, stops[1])
    _wire_opening(model, tokenizer)
    with torch.no_grad():  # or the positions would drown the sound
        model.model.audio_tower.conv_out.weight.mul_(20)
    model.generation_config = tf.GenerationConfig(eos_token_id=stops, pad_token_id=stops[1], do_sample=False)
    model.save_pretrained(out)
    tf.Qwen3ASRProcessor(tf.Qwen3ASRFeatureExtractor(), tokenizer, QWEN_TEMPLATE).save_pretrained(out)
    layouts.qwen_tokenizer(out)


@torch.no_grad()
def _wire_opening(model: Any, tokenizer: Any) -> None:
    """Put steps before the counter's first, in the next few hidden dimensions."""
    embed, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    steps = [tokenizer.convert_tokens_to_ids(step) for step in QWEN_OPENING]
    for dimension, (these, following) in enumerate(pairwise(steps), COUNTER):
        for name, weight in model.get_decoder().layers.named_parameters():
            if name.removesuffix(".weight").endswith(WRITERS):
                weight[dimension] = 0
        embed[:, dimension], head[:, dimension] = 0, -200
        embed[these, 0], embed[these, dimension], head[following, dimension] = 0, 1, 0


def voxtral(out: Path) -> None:
    """Its only tokenizer is tekken.json, and it has no chat template."""
    words = [word.replace("Ġ", " ").encode() for group in GROUPS for word in group]
    pieces = [bytes([byte]) for byte in range(256)]
    pieces = list(dict.fromkeys(pieces + [word[:end] for word in words for end in range(2, len(word) + 1)]))
    ids = {piece.decode("latin-1").replace(" ", "Ġ"): at for at, piece in enumerate(pieces, TEKKEN_SPECIAL)}
    text = text_config(make_tokenizer(QWEN_TOKENS, "<|im_end|>"))
    text |= {"vocab_size": TEKKEN_SPECIAL + len(pieces), "bos_token_id": 1, "eos_token_id": 2}
    config = tf.VoxtralConfig(
        text_config={**text, "head_dim": 32, "max_position_embeddings": 131072, "sliding_window": None},
        # The projector reads four frames as one, which is `intermediate_size` wide.
        audio_config=dict(hidden_size=16, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1),
        audio_token_id=24,
    )
    model = tf.VoxtralForConditionalGeneration(config)
    randomise(model)
    wire_counter(model, SimpleNamespace(convert_tokens_to_ids=lambda group: [ids[word] for word in group]), 2)
    model.generation_config = tf.GenerationConfig(bos_token_id=1, eos_token_id=2, pad_token_id=11)
    model.save_pretrained(out)
    edit_json(out / "config.json", lambda config: layouts.old_rope(config["text_config"]))
    tf.WhisperFeatureExtractor(feature_size=128).save_pretrained(out)
    edit_json(out / "preprocessor_config.json", lambda own: own.update(processor_class="VoxtralProcessor"))
    (out / "tekken.json").write_text(json.dumps(_tekken(pieces)))


def _tekken(pieces: list[bytes]) -> dict[str, Any]:
    return {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": TEKKEN_SPECIAL + len(pieces),
            "default_num_special_tokens": TEKKEN_SPECIAL,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": TEKKEN_MARKS.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(TEKKEN_SPECIAL)
        ],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "audio_encoding_config": {"num_mel_bins": 128, "hop_length": 160, "window_size": 400},
            "chunk_length_s": 30.0,
        },
    }

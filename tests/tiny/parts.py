"""Tokenizers, templates and weights for the tiny builds.

Replies are 8 to 12 nonsense words and then an end token. Left alone, random weights loop for ever,
so a few hidden dimensions are kept as a step counter: it decides which group of words may come
next, and the input decides which word of the group does.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

HIDDEN = 96
MIN_WORDS = 8
ENDINGS = ["a", "e", "i", "o", "u", "ak", "al", "am", "ed", "en", "ig", "ip", "ob", "or", "ul", "us"]
# One group of words per reply position. Only the first group has no leading space.
GROUPS = [[onset + end for end in ENDINGS] for onset in ["B", *("Ġ" + c for c in "dfghklmprst")]]
COUNTER = len(GROUPS) + 1  # how many hidden dimensions the step counter takes
WRITERS = ("o_proj", "out_proj", "down_proj", "per_layer_projection")
WHOLE_WORDS = ["yes", "no", "system", "user", "assistant"]

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_VISION_TOKENS = QWEN_TOKENS + [
    f"<|{name}|>"
    for name in [
        "object_ref_start",
        "object_ref_end",
        "box_start",
        "box_end",
        "quad_start",
        "quad_end",
        "vision_start",
        "vision_end",
        "vision_pad",
        "image_pad",
        "video_pad",
    ]
]
QWEN_AUDIO_TOKENS = [*QWEN_TOKENS, "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
GLM_TOKENS = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"] + [
    f"<|{name}|>"
    for name in [
        "system",
        "user",
        "assistant",
        "observation",
        "begin_of_image",
        "end_of_image",
        "begin_of_video",
        "end_of_video",
    ]
]
# Added to the GLM vocabulary without being special, so skip_special_tokens leaves them in.
GLM_PLAIN_TOKENS = ["<think>", "</think>", "<|image|>", "<|video|>"]

IS_IMAGE = "part.type == 'image' or 'image' in part or 'image_url' in part"
IS_VIDEO = "part.type == 'video' or 'video' in part"
QWEN_VISION_PARTS = {
    IS_IMAGE: "<|vision_start|><|image_pad|><|vision_end|>",
    IS_VIDEO: "<|vision_start|><|video_pad|><|vision_end|>",
}
HELPFUL = "You are a helpful assistant."


def content_template(media: dict[str, str]) -> str:
    """Jinja for one message body; `media` maps a test on `part` to its placeholder."""
    branches = "".join(f"{{% elif {test} %}}{text}" for test, text in media.items())
    return (
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        "{% if part.type == 'text' %}{{ part.text }}" + branches + "{% endif %}"
        "{% endfor %}{% endif %}"
    )


def chatml_template(media: dict[str, str], default_system: str | None) -> str:
    opening = ""
    if default_system:
        opening = (
            "{% if messages[0].role != 'system' %}"
            f"<|im_start|>system\n{default_system}<|im_end|>\n"
            "{% endif %}"
        )
    return (
        "{% set seen = namespace(n=0) %}" + opening + "{% for turn in messages %}"
        "<|im_start|>{{ turn.role }}\n" + content_template(media) + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def glm_template() -> str:
    body = content_template({IS_IMAGE: "<|begin_of_image|><|image|><|end_of_image|>"})
    return (
        "[gMASK]<sop>{% for turn in messages %}<|{{ turn.role }}|>\n" + body + "{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    )


def marked_template(image: str, user: str, assistant: str, end: str, opening: str = "") -> str:
    """For a family whose turns each open with a mark and close with `end`."""
    return (
        f"{opening}{{% for turn in messages %}}"
        f"{{{{ {assistant!r} if turn.role == 'assistant' else {user!r} }}}}"
        f"{content_template({IS_IMAGE: image})}{{{{ {end!r} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {assistant!r} }}}}{{% endif %}}"
    )


def named_tokenizer(marks: list[str], eos: str, **named: str) -> Any:
    """`named` become attributes, such as image_token, which is how newer processors find them."""
    special = list(dict.fromkeys(["<|endoftext|>", *marks, *named.values()]))
    return make_tokenizer(special, eos, padding_side="left", **named)


def make_tokenizer(special: list[str], eos: str, append: str | None = None, **options: Any) -> Any:
    """Byte-level BPE that can spell any text. `append` is a token added to every encoding."""
    vocab = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in WHOLE_WORDS + [word for group in GROUPS for word in group]:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append((word[: end - 1], word[end - 1]))
    core = Tokenizer(models.BPE(vocab, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    if append:
        core.post_processor = processors.TemplateProcessing(
            single=f"$A {append}", special_tokens=[(append, core.token_to_id(append))]
        )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, pad_token="<|endoftext|>",
        extra_special_tokens=special[1:], model_input_names=["input_ids", "attention_mask"], **options,
    )  # fmt: skip


def text_config(tokenizer: Any, **rope: Any) -> dict[str, Any]:
    return dict(
        vocab_size=len(tokenizer), hidden_size=HIDDEN, intermediate_size=128, num_hidden_layers=3,
        num_attention_heads=6, num_key_value_heads=3, max_position_embeddings=32768,
        bos_token_id=None, eos_token_id=tokenizer.eos_token_id,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0, **rope},
    )  # fmt: skip


def token_ids(tokenizer: Any, **tokens: str) -> dict[str, int]:
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(t) for name, t in tokens.items()}


def qwen_vision_ids(tokenizer: Any) -> dict[str, int]:
    return token_ids(
        tokenizer, image="<|image_pad|>", video="<|video_pad|>",
        vision_start="<|vision_start|>", vision_end="<|vision_end|>",
    )  # fmt: skip


def pixel_limits(low: int, high: int) -> dict[str, int]:
    return {"shortest_edge": low, "longest_edge": high}


@torch.no_grad()
def randomise(model: Any, sharpness: float = 2.5) -> None:
    """Unit-gain weights. The stock 0.02 scale makes a small model all but ignore its input."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a slow decay, or linear attention forgets all but the last tokens
            weight.fill_(-5.0)
            continue
        if weight.ndim == 1:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
        is_table = any(key in name for key in ("embed_tokens", "pos_embed", "embed_positions"))
        fan_in = weight.shape[-1] if ".experts." in name else weight[0].numel()
        weight.copy_(torch.from_numpy(noise * (0.5 if is_table else fan_in**-0.5)))
    for layer in model.get_decoder().layers:  # sharper attention, so that single tokens matter
        if attention := getattr(layer, "self_attn", None):
            getattr(attention, "q_norm", attention.q_proj).weight.mul_(sharpness)
            attention.o_proj.weight.mul_(2.0)


@torch.no_grad()
def wire_counter(model: Any, tokenizer: Any, stop_id: int) -> None:
    """Make each word group lead to the next one, and the last group to the end token."""
    embed, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for name, weight in model.get_decoder().layers.named_parameters():
        if name.removesuffix(".weight").endswith(WRITERS):  # no layer may write to the counter
            weight[..., :COUNTER, :] = 0
    embed[:, :COUNTER] = 0
    embed[:, 0] = 1
    head[:, :COUNTER] = -200  # every token is barred at every step until it is allowed below
    for step, group in enumerate(GROUPS):
        ids = tokenizer.convert_tokens_to_ids(group)
        head[ids, step] = 0
        embed[ids, 0] = 0
        embed[ids, step + 1] = 1
    embed /= float(getattr(model.get_input_embeddings(), "embed_scale", 1))
    head[stop_id, MIN_WORDS:COUNTER] = 0
    head[stop_id] *= 2  # lets it win now and then, so that replies differ in length


def save(out: Path, model: Any, processor: Any, stop: str, **sampling: Any) -> None:
    tokenizer = processor.tokenizer
    stop_id = tokenizer.convert_tokens_to_ids(stop)
    randomise(model)
    wire_counter(model, tokenizer, stop_id)
    stop_ids = list(dict.fromkeys([tokenizer.eos_token_id, stop_id, tokenizer.pad_token_id]))
    model.generation_config = tf.GenerationConfig(
        eos_token_id=stop_ids, pad_token_id=tokenizer.pad_token_id, **sampling
    )
    model.save_pretrained(out)
    processor.save_pretrained(out)

"""Tiny builds whose layers are of two kinds."""

from pathlib import Path
from typing import Any

import transformers as tf
from tokenizers.processors import TemplateProcessing

from tests.tiny import builds, parts


def gemma3(out: Path) -> None:
    """Its window is shorter than an image, so a mask that is wrong in either way changes the answer."""
    tokenizer = parts.named_tokenizer(
        ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>", bos_token="<bos>",
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>",
    )  # fmt: skip
    # As in the real ones, both the template and the tokenizer add the opening token.
    opening = [("<bos>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=opening)
    text = parts.text_config(tokenizer) | dict(
        num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=32,
        head_dim=16, query_pre_attn_scalar=64, pad_token_id=tokenizer.pad_token_id, tie_word_embeddings=False,
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    )  # fmt: skip
    config = tf.Gemma3Config(
        text_config=text, mm_tokens_per_image=64, tie_word_embeddings=False,
        vision_config=dict(builds.SMALL_TOWER, image_size=224, patch_size=14, vision_use_head=False),
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id, eoi_token_index=tokenizer.eoi_token_id,
    )  # fmt: skip
    marks = ("<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n", "<bos>")
    template = parts.marked_template("<start_of_image>", *marks)
    processor = tf.Gemma3Processor(tf.Gemma3ImageProcessor(), tokenizer, template, image_seq_length=64)
    model = tf.Gemma3ForConditionalGeneration(config)
    sampling = dict(do_sample=True, top_k=64, top_p=0.95, cache_implementation="hybrid")
    parts.save(out, model, processor, "<end_of_turn>", **sampling)


def qwen3_5(out: Path) -> None:
    _qwen3_5(out, tf.Qwen3_5Config)


def qwen3_5_moe(out: Path) -> None:
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    _qwen3_5(out, tf.Qwen3_5MoeConfig, **experts, shared_expert_intermediate_size=32)


def _qwen3_5(out: Path, config_class: Any, **more: Any) -> None:
    tokenizer = parts.make_tokenizer(parts.QWEN_VISION_TOKENS, "<|im_end|>")
    _, processor = builds.qwen3_parts(tokenizer, None, parts.pixel_limits(65536, 16777216))
    rope = dict(mrope_section=[4, 2, 2], mrope_interleaved=True, partial_rotary_factor=0.25)
    text = parts.text_config(tokenizer, **rope) | dict(
        num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2, head_dim=64,
        linear_key_head_dim=16, linear_value_head_dim=24, linear_num_key_heads=2, linear_num_value_heads=4,
    )  # fmt: skip
    vision = dict(
        depth=2, hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=parts.HIDDEN,
        num_position_embeddings=64,
    )  # fmt: skip
    config = config_class(text_config=text | more, vision_config=vision, **parts.qwen_vision_ids(tokenizer))
    parts.save(out, tf.AutoModelForImageTextToText.from_config(config), processor, "<|im_end|>")

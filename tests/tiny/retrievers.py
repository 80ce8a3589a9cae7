"""Tiny builds of models that only embed."""

from pathlib import Path

import torch
import transformers as tf

from tests.tiny import parts
from tests.tiny.builds import SMALL_TOWER
from tests.tiny.parts import HIDDEN


def colqwen2(out: Path) -> None:
    """Like the real one, its tokenizer pads on the left."""
    tokenizer = parts.make_tokenizer(parts.QWEN_VISION_TOKENS, "<|im_end|>", padding_side="left")
    backbone = tf.Qwen2VLConfig(
        text_config=parts.text_config(tokenizer, mrope_section=[2, 3, 3]),
        vision_config=dict(depth=2, embed_dim=32, hidden_size=HIDDEN, mlp_ratio=2, num_heads=2),
        **parts.qwen_vision_ids(tokenizer),
    )
    model = tf.ColQwen2ForRetrieval(tf.ColQwen2Config(vlm_config=backbone))
    parts.randomise(model)
    model.save_pretrained(out)
    images = tf.Qwen2VLImageProcessor(size=parts.pixel_limits(3136, 602112))
    tf.ColQwen2Processor(images, tokenizer).save_pretrained(out)


def siglip(out: Path) -> None:
    tokenizer = parts.make_tokenizer(["<|endoftext|>"], "<|endoftext|>", append="<|endoftext|>")
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = [
        "input_ids"
    ]  # as the real one
    ids = dict(bos_token_id=None, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    config = tf.SiglipConfig(
        text_config=dict(**SMALL_TOWER, vocab_size=len(tokenizer), **ids),
        vision_config=dict(**SMALL_TOWER, image_size=64, patch_size=16),
    )
    torch.manual_seed(0)
    model = tf.SiglipModel(config)
    model.logit_scale.data.fill_(2.0)
    model.logit_bias.data.fill_(-1.0)
    model.save_pretrained(out)
    tf.SiglipProcessor(tf.SiglipImageProcessor(size={"height": 64, "width": 64}), tokenizer).save_pretrained(
        out
    )

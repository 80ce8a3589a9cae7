"""Tiny random-weight builds of the real architectures, made with no download.

Directory layout, special tokens, prompt formats, patch sizes and pixel limits follow the published
checkpoints; vocabulary, token ids and layer sizes do not. Those that the benchmarks enlarge (qwen2_vl,
qwen3_vl, glm_ocr) keep today's form of config.json, as a fine-tune has it, and a tokenizer that can grow.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from tests.tiny import layouts
from tests.tiny.parts import (
    GLM_PLAIN_TOKENS,
    GLM_TOKENS,
    HELPFUL,
    HIDDEN,
    IS_IMAGE,
    QWEN_AUDIO_TOKENS,
    QWEN_TOKENS,
    QWEN_VISION_PARTS,
    QWEN_VISION_TOKENS,
    chatml_template,
    glm_template,
    make_tokenizer,
    pixel_limits,
    qwen_vision_ids,
    randomise,
    save,
    text_config,
    token_ids,
    wire_counter,
)

SMALL_TOWER = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)


def qwen3_parts(tokenizer: Any, system: str | None, limits: dict[str, int]) -> tuple[Any, Any]:
    text = text_config(tokenizer, mrope_section=[4, 2, 2], mrope_interleaved=True)
    vision = dict(
        depth=2, hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=HIDDEN,
        num_position_embeddings=64, deepstack_visual_indexes=[0],
    )  # fmt: skip
    config = tf.Qwen3VLConfig(
        text_config={**text, "head_dim": 16}, vision_config=vision, **qwen_vision_ids(tokenizer)
    )
    pixels = dict(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    processor = tf.Qwen3VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(size=limits, **pixels),
        video_processor=tf.Qwen3VLVideoProcessor(size=pixel_limits(4096, 25165824), **pixels),
        tokenizer=tokenizer,
        chat_template=chatml_template(QWEN_VISION_PARTS, system),
    )
    return tf.Qwen3VLForConditionalGeneration(config), processor


def qwen3_vl(out: Path) -> None:
    tokenizer = make_tokenizer(QWEN_VISION_TOKENS, "<|im_end|>")
    model, processor = qwen3_parts(tokenizer, None, pixel_limits(65536, 16777216))
    save(out, model, processor, "<|im_end|>", do_sample=True, temperature=0.7, top_k=20, top_p=0.8)
    layouts.split_processor(out)
    layouts.move_template(out, "chat_template.json", "tokenizer_config.json")


def qwen3_vl_embedding(out: Path) -> None:
    """Like the real one: the tokenizer appends the token to pool, and there is no lm_head."""
    tokenizer = make_tokenizer(QWEN_VISION_TOKENS, "<|im_end|>", append="<|endoftext|>")
    system = r"{{ 'Represent the user\'s input.' }}"
    model, processor = qwen3_parts(tokenizer, system, pixel_limits(4096, 1310720))
    randomise(model, sharpness=4.0)  # or a long instruction drowns out a small image
    weights = {k: v for k, v in model.state_dict().items() if k != "lm_head.weight"}
    model.save_pretrained(out, state_dict=weights)
    processor.save_pretrained(out)
    layouts.qwen3_search_files(out)


def qwen2_vl(out: Path) -> None:
    tokenizer = make_tokenizer(QWEN_VISION_TOKENS, "<|im_end|>", padding_side="left")
    config = tf.Qwen2VLConfig(
        text_config=text_config(tokenizer, mrope_section=[2, 3, 3]),
        vision_config=dict(depth=2, embed_dim=32, hidden_size=HIDDEN, mlp_ratio=2, num_heads=2),
        **qwen_vision_ids(tokenizer),
    )
    processor = tf.Qwen2VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(size=pixel_limits(3136, 12845056)),
        video_processor=tf.Qwen2VLVideoProcessor(size=pixel_limits(3136, 12845056)),
        tokenizer=tokenizer,
        chat_template=chatml_template(QWEN_VISION_PARTS, HELPFUL),
    )
    model = tf.Qwen2VLForConditionalGeneration(config)
    save(out, model, processor, "<|im_end|>", do_sample=True, temperature=0.01, top_k=1, top_p=0.001)
    layouts.qwen2_processor(out)


def qwen2_audio(out: Path) -> None:
    tokenizer = make_tokenizer(QWEN_AUDIO_TOKENS, "<|im_end|>", padding_side="left")
    config = tf.Qwen2AudioConfig(
        text_config={"model_type": "qwen2", **text_config(tokenizer), "max_position_embeddings": 8192},
        audio_config=dict(
            model_type="qwen2_audio_encoder", d_model=32, encoder_layers=1,
            encoder_attention_heads=2, encoder_ffn_dim=64,
        ),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )  # fmt: skip
    processor = tf.Qwen2AudioProcessor(
        feature_extractor=tf.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True),
        tokenizer=tokenizer,
        chat_template=chatml_template({}, HELPFUL),
    )
    model = tf.Qwen2AudioForConditionalGeneration(config)
    save(out, model, processor, "<|im_end|>", do_sample=True, temperature=0.7, top_k=20, top_p=0.5)
    layouts.sparse_config(out)
    layouts.split_processor(out)
    layouts.move_template(out, "tokenizer_config.json")  # it knows no sound; the processor's class has one


def glm_ocr(out: Path) -> None:
    tokenizer = make_tokenizer(GLM_TOKENS, "<|endoftext|>", padding_side="left")
    tokenizer.add_tokens(GLM_PLAIN_TOKENS)
    text = text_config(tokenizer, mrope_section=[4, 6, 6], partial_rotary_factor=1.0)
    config = tf.GlmOcrConfig(
        text_config={**text, "head_dim": 32},  # its heads together are wider than the model
        vision_config=dict(depth=2, hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=HIDDEN
        ),
        **token_ids(
            tokenizer, image="<|image|>", video="<|video|>",
            image_start="<|begin_of_image|>", image_end="<|end_of_image|>",
            video_start="<|begin_of_video|>", video_end="<|end_of_video|>",
        ),
    )  # fmt: skip
    processor = tf.Glm46VProcessor(
        image_processor=tf.Glm46VImageProcessor(size=pixel_limits(12544, 9633792)),
        video_processor=tf.Glm46VVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=glm_template(),
    )
    # The real model ends its turn with <|user|>, which is not the tokenizer's eos token.
    save(out, tf.GlmOcrForConditionalGeneration(config), processor, "<|user|>")
    layouts.multi_token_layer(out)
    layouts.split_processor(out)
    (out / "video_preprocessor_config.json").unlink()


def qwen2_5_vl(out: Path) -> None:
    tokenizer = make_tokenizer(QWEN_VISION_TOKENS, "<|im_end|>", padding_side="left")
    vision = dict(
        depth=2, hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=HIDDEN,
        fullatt_block_indexes=[1], tokens_per_second=2,
    )  # fmt: skip
    config = tf.Qwen2_5_VLConfig(
        text_config=text_config(tokenizer, mrope_section=[2, 3, 3]),
        vision_config=vision,
        **qwen_vision_ids(tokenizer),
    )
    processor = tf.Qwen2_5_VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(size=pixel_limits(3136, 12845056)),
        video_processor=tf.Qwen2VLVideoProcessor(size=pixel_limits(3136, 12845056)),
        tokenizer=tokenizer,
        chat_template=chatml_template(QWEN_VISION_PARTS, HELPFUL),
    )
    model = tf.Qwen2_5_VLForConditionalGeneration(config)
    save(out, model, processor, "<|im_end|>", do_sample=True, temperature=1e-6, repetition_penalty=1.05)
    layouts.flat_config(out)
    layouts.qwen2_processor(out, old_size=True)
    layouts.qwen_tokenizer(out)


def idefics3(out: Path) -> None:
    """SmolVLM's architecture, with tiles of 64 pixels."""
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = [
        *QWEN_TOKENS,
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *cells,
    ]
    tokenizer = make_tokenizer(special, "<|im_end|>")
    config = tf.Idefics3Config(
        text_config={"model_type": "llama", **text_config(tokenizer)},
        vision_config=dict(**SMALL_TOWER, image_size=64, patch_size=16),
        pad_token_id=tokenizer.pad_token_id,
        **token_ids(tokenizer, image="<image>"),
    )
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 64})
    template = chatml_template({IS_IMAGE: "<image>"}, None)
    processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    save(out, tf.Idefics3ForConditionalGeneration(config), processor, "<|im_end|>")


def llava(out: Path) -> None:
    tokenizer = make_tokenizer([*QWEN_TOKENS, "<image>"], "<|im_end|>")
    config = tf.LlavaConfig(
        text_config={"model_type": "llama", **text_config(tokenizer)},
        vision_config=dict(model_type="clip_vision_model", **SMALL_TOWER, image_size=64, patch_size=16),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = tf.LlavaProcessor(
        clip_images(),
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chatml_template({IS_IMAGE: "<image>"}, None),
    )
    save(out, tf.LlavaForConditionalGeneration(config), processor, "<|im_end|>")


def clip_images() -> Any:
    return tf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size={"height": 64, "width": 64})


def clip(out: Path) -> None:
    tokenizer = make_tokenizer(["<|endoftext|>"], "<|endoftext|>", append="<|endoftext|>")
    ids = dict(bos_token_id=None, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    config = tf.CLIPConfig(
        text_config=dict(**SMALL_TOWER, vocab_size=len(tokenizer), **ids),
        vision_config=dict(**SMALL_TOWER, image_size=64, patch_size=16),
        projection_dim=24,
    )
    torch.manual_seed(0)
    tf.CLIPModel(config).save_pretrained(out)
    tf.CLIPProcessor(clip_images(), tokenizer).save_pretrained(out)


def projector(out: Path) -> None:
    """A Laguna Vision checkpoint: a CLIP tower, an MLP, and a Llama whose config knows no end of turn."""
    tokenizer = make_tokenizer(QWEN_TOKENS, "<|endoftext|>", chat_template=chatml_template({}, None))
    backbone = tf.LlamaForCausalLM(tf.LlamaConfig(**text_config(tokenizer)))
    randomise(backbone)
    wire_counter(backbone, tokenizer, tokenizer.convert_tokens_to_ids("<|im_end|>"))
    backbone.save_pretrained(out / "backbone")
    tokenizer.save_pretrained(out / "backbone")
    clip(out / "encoder")
    layers = torch.nn.Sequential(torch.nn.Linear(39, 16), torch.nn.GELU(), torch.nn.Linear(16, HIDDEN))
    for weight in layers.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    spec = dict(input_dim=39, hidden_dim=16, embedding_dim=HIDDEN, model_id="backbone", encoder_id="encoder")
    (out / "latest").mkdir()
    torch.save(layers.state_dict(), out / "latest" / "projector.pt")
    (out / "latest" / "projector_spec.json").write_text(json.dumps(spec))

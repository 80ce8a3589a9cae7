"""Tiny builds of further families. Their templates keep only each one's turn marks and placeholders."""

import json
from pathlib import Path
from typing import Any

import transformers as tf

from tests.inputs import edit_json
from tests.tiny import builds, parts
from tests.tiny.builds import SMALL_TOWER
from tests.tiny.parts import HIDDEN, IS_IMAGE, marked_template, named_tokenizer, save, text_config

EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
GLM_TOWER = dict(depth=2, hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=HIDDEN)
PIXTRAL_TOWER = dict(SMALL_TOWER, model_type="pixtral", image_size=1540, patch_size=14, head_dim=16)
SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}"
    "{{ ':' if turn.content[0].type == 'image' else ': ' }}"
    + parts.content_template({IS_IMAGE: "<image>"})
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def decoder(tokenizer: Any, model_type: str, **more: Any) -> dict[str, Any]:
    return {"model_type": model_type, **text_config(tokenizer), "head_dim": 16, **more}


def smolvlm(out: Path) -> None:
    """Like the real ones, it names a processor that cannot be made without num2words."""
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = named_tokenizer(
        cells, "<end_of_utterance>", bos_token="<|im_start|>", end_of_utterance_token="<end_of_utterance>",
        image_token="<image>",
        fake_image_token="<fake_token_around_image>", global_image_token="<global-img>",
    )  # fmt: skip
    config = tf.SmolVLMConfig(
        text_config=decoder(tokenizer, "llama"), tie_word_embeddings=False,
        vision_config=dict(SMALL_TOWER, image_size=384, patch_size=32), scale_factor=3,
        image_token_id=tokenizer.image_token_id, pad_token_id=128002, use_cache=False,
    )  # fmt: skip
    images = tf.SmolVLMImageProcessor(size={"longest_edge": 768}, max_image_size={"longest_edge": 384})
    processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=SMOLVLM_TEMPLATE)
    save(out, tf.SmolVLMForConditionalGeneration(config), processor, "<end_of_utterance>")
    named = {"processor_class": "SmolVLMProcessor"}
    video = {"video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 384}}}
    images.save_pretrained(out)
    edit_json(out / "preprocessor_config.json", lambda config: config.update(named | video))
    (out / "processor_config.json").write_text(json.dumps(named | {"image_seq_len": 16}))
    edit_json(out / "tokenizer_config.json", lambda config: config.update(named))


def qwen3_vl_moe(out: Path) -> None:
    tokenizer = parts.make_tokenizer(parts.QWEN_VISION_TOKENS, "<|im_end|>")
    dense, processor = builds.qwen3_parts(tokenizer, None, parts.pixel_limits(65536, 16777216))
    text = text_config(tokenizer, mrope_section=[4, 2, 2], mrope_interleaved=True)
    vision = dense.config.vision_config.to_dict()
    del vision["model_type"]
    config = tf.Qwen3VLMoeConfig(
        text_config=dict(text, **EXPERTS, num_experts=4, head_dim=16, tie_word_embeddings=False),
        vision_config=vision, **parts.qwen_vision_ids(tokenizer),
    )  # fmt: skip
    save(out, tf.Qwen3VLMoeForConditionalGeneration(config), processor, "<|im_end|>")


def paddleocr_vl(out: Path) -> None:
    """Its heads are wider than the hidden size shared among them, as the real one's are."""
    start, image, end = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
    tokenizer = named_tokenizer(["</s>", start, end, "<|video_pad|>"], "</s>", image_token=image)
    text = text_config(tokenizer, mrope_section=[4, 6, 6]) | {"head_dim": 32, "tie_word_embeddings": False}
    config = tf.PaddleOCRVLConfig(
        text_config=text, vision_config=SMALL_TOWER, tie_word_embeddings=False,
        **parts.token_ids(tokenizer, image=image, video="<|video_pad|>", vision_start=start, vision_end=end),
    )  # fmt: skip
    images = tf.PaddleOCRVLImageProcessor(size=parts.pixel_limits(147384, 2822400))
    template = marked_template(start + image + end, "User: ", "Assistant: ", "\n")
    processor = tf.PaddleOCRVLProcessor(images, tokenizer, template)
    save(out, tf.PaddleOCRVLForConditionalGeneration(config), processor, "</s>")


def glm_family(out: Path, config_class: Any, processors: str, **text: Any) -> None:
    """The rotary embedding turns only half of each head."""
    tokenizer = parts.make_tokenizer(parts.GLM_TOKENS, "<|endoftext|>", padding_side="left")
    tokenizer.add_tokens(parts.GLM_PLAIN_TOKENS)
    config = config_class(
        text_config=text_config(tokenizer, mrope_section=[2, 1, 1], partial_rotary_factor=0.5) | text,
        vision_config=dict(GLM_TOWER),
        **parts.token_ids(
            tokenizer, image="<|image|>", video="<|video|>",
            image_start="<|begin_of_image|>", image_end="<|end_of_image|>",
            video_start="<|begin_of_video|>", video_end="<|end_of_video|>",
        ),
    )  # fmt: skip
    processor = getattr(tf, f"{processors}Processor")(
        image_processor=getattr(tf, f"{processors}ImageProcessor")(size=parts.pixel_limits(12544, 9633792)),
        video_processor=getattr(tf, f"{processors}VideoProcessor")(),
        tokenizer=tokenizer,
        chat_template=parts.glm_template(),
    )
    save(out, tf.AutoModelForImageTextToText.from_config(config), processor, "<|user|>")


def glm4v(out: Path) -> None:
    glm_family(out, tf.Glm4vConfig, "Glm4v")


def glm46v(out: Path) -> None:
    glm_family(out, tf.Glm46VConfig, "Glm46V")


def glm4v_moe(out: Path) -> None:
    """Its first layer is dense."""
    glm_family(out, tf.Glm4vMoeConfig, "Glm4v", n_routed_experts=4, head_dim=16, **EXPERTS)


def internvl(out: Path) -> None:
    tokenizer = named_tokenizer(
        parts.QWEN_TOKENS, "<|im_end|>", start_image_token="<img>", end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>", video_token="<video>",
    )  # fmt: skip
    config = tf.InternVLConfig(
        text_config=decoder(tokenizer, "qwen2"), tie_word_embeddings=False, image_seq_length=16,
        vision_config=dict(SMALL_TOWER, image_size=(448, 448), patch_size=(56, 56)),
        image_token_id=tokenizer.context_image_token_id,
    )  # fmt: skip
    size = {"height": 448, "width": 448}
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=size), tokenizer, tf.InternVLVideoProcessor(size=size),
        image_seq_length=16, chat_template=parts.chatml_template({IS_IMAGE: "<IMG_CONTEXT>\n"}, None),
    )  # fmt: skip
    save(out, tf.InternVLForConditionalGeneration(config), processor, "<|im_end|>")


def mistral_family(out: Path, config_class: Any, merge: int, model_type: str, **text: Any) -> None:
    tokenizer = named_tokenizer(["</s>", "[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"], "</s>")
    config = config_class(
        text_config=decoder(tokenizer, model_type, sliding_window=None, **text),
        vision_config=dict(PIXTRAL_TOWER),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"), tie_word_embeddings=False,
        vision_feature_layer=-1, vision_feature_select_strategy="full",
    )  # fmt: skip
    processor = tf.PixtralProcessor(
        tf.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14), tokenizer, patch_size=14,
        spatial_merge_size=merge, chat_template=marked_template("[IMG]", "[INST]", "[/INST]", ""),
    )  # fmt: skip
    save(out, tf.AutoModelForImageTextToText.from_config(config), processor, "</s>")


def mistral3(out: Path) -> None:
    mistral_family(out, tf.Mistral3Config, 2, "mistral")


def ministral3(out: Path) -> None:
    """It scales queries by their position. As in the real ones, that starts too late for a start-up check."""
    rope = dict(
        rope_type="yarn", rope_theta=10000.0, factor=256.0, original_max_position_embeddings=128,
        llama_4_scaling_beta=1.0,
    )  # fmt: skip
    mistral_family(out, tf.Mistral3Config, 2, "ministral3", rope_parameters=rope)


def pixtral(out: Path) -> None:
    """Pixtral 12B: a LLaVA whose images have sizes."""
    mistral_family(out, tf.LlavaConfig, 1, "mistral")


def lighton_ocr(out: Path) -> None:
    """Like the real ones, its config gives Mistral 3's type, and a context of 8,192 tokens."""
    tokenizer = named_tokenizer(
        parts.QWEN_TOKENS, "<|im_end|>",
        image_token="<|image_pad|>", image_break_token="<|vision_pad|>", image_end_token="<|vision_end|>",
    )  # fmt: skip
    config = tf.LightOnOcrConfig(
        text_config=decoder(tokenizer, "qwen3", max_position_embeddings=8192),
        vision_config=dict(PIXTRAL_TOWER), image_token_id=tokenizer.image_token_id, tie_word_embeddings=False,
    )  # fmt: skip
    processor = tf.LightOnOcrProcessor(
        tf.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14), tokenizer,
        chat_template=parts.chatml_template({IS_IMAGE: "<|image_pad|>"}, None),
    )  # fmt: skip
    save(out, tf.LightOnOcrForConditionalGeneration(config), processor, "<|im_end|>")
    published = {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    edit_json(out / "config.json", lambda config: config.update(published))


def gemma4(out: Path) -> None:
    """Stands for every family that mmhandlers knows nothing about. It has no audio tower."""
    tokenizer = named_tokenizer(
        ["<|turn>", "<turn|>", "<|video|>"], "<turn|>", bos_token="<bos>",
        boi_token="<|image>", eoi_token="<image|>", image_token="<|image|>",
        boa_token="<|audio>", eoa_token="<audio|>", audio_token="<|audio|>",
    )  # fmt: skip
    text = text_config(tokenizer) | dict(
        num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=32,
        head_dim=16, global_head_dim=32, num_kv_shared_layers=2, final_logit_softcapping=30.0,
        vocab_size_per_layer_input=len(tokenizer), hidden_size_per_layer_input=8,
        pad_token_id=tokenizer.pad_token_id, tie_word_embeddings=False,
    )  # fmt: skip
    del text["rope_parameters"]  # it has one set for each kind of layer
    config = tf.Gemma4Config(
        text_config=text, tie_word_embeddings=False,
        vision_config=dict(SMALL_TOWER, num_key_value_heads=2, head_dim=16, position_embedding_size=1024),
        **parts.token_ids(
            tokenizer, image="<|image|>", video="<|video|>", audio="<|audio|>", boi="<|image>", eoi="<image|>"
        ),
    )  # fmt: skip
    template = marked_template("<|image|>", "<|turn>user\n", "<|turn>model\n", "<turn|>\n", "<bos>")
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(), tf.Gemma4ImageProcessor(max_soft_tokens=70), tokenizer,
        tf.Gemma4VideoProcessor(), template,
    )  # fmt: skip
    save(out, tf.Gemma4ForConditionalGeneration(config), processor, "<turn|>")

"""Random-weight models of real width, stored in bfloat16 as the published ones are. No download.

On a GPU they have the deployed models' full size. On a CPU they keep a share of the layers, and the same
share of the vocabulary and of the encoder, so that time is divided between the parts as in the real one.
"""

import json
import re
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers as tf

from benchmarks.speed.workloads import corpus
from tests.tiny import find_build

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
ENCODER_DEPTHS = ("depth", "encoder_layers", "num_hidden_layers")
NORMS_THAT_ADD_ONE = ("Gemma3RMSNorm", "Qwen3_5RMSNorm")


@dataclass(frozen=True)
class Shape:
    build: str  # the tiny build that gives its processor and token ids
    text: tuple[int, ...]  # TEXT_FIELDS
    encoder: dict
    cpu_layers: int = 4
    mrope: tuple[int, ...] = (16, 24, 24)
    head: int = 128
    period: tuple[str, ...] = ()  # the kinds of its layers, which repeat
    more_text: dict = field(default_factory=dict)


def _qwen2(text: tuple[int, ...]) -> Shape:
    return Shape(
        "qwen2_vl", text, dict(depth=32, embed_dim=1280, mlp_ratio=4, num_heads=16, hidden_size=text[0])
    )


def _qwen3(text: tuple[int, ...], depth: int, width: int, inner: int) -> Shape:
    encoder = dict(
        depth=depth,
        hidden_size=width,
        intermediate_size=inner,
        num_heads=16,
        out_hidden_size=text[0],
        num_position_embeddings=2304,
    )
    return Shape("qwen3_vl", text, encoder, mrope=(24, 20, 20))


def _qwen3_5(dense: Shape, value_heads: int) -> Shape:
    linear = dict(linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=16)
    period = ("linear_attention",) * 3 + ("full_attention",)
    more = linear | {"linear_num_value_heads": value_heads}
    return Shape("qwen3_5", dense.text, dense.encoder, 4, (11, 11, 10), 256, period, more)


GEMMA3 = Shape(
    "gemma3",
    (2560, 10_240, 34, 8, 4, 262_208),
    dict(
        num_hidden_layers=27, hidden_size=1152, intermediate_size=4304, num_attention_heads=16, image_size=896
    ),
    cpu_layers=6,
    mrope=(),
    head=256,
    period=("sliding_attention",) * 5 + ("full_attention",),
    more_text=dict(sliding_window=1024, query_pre_attn_scalar=256),
)
GEMMA3_IMAGE_TOKENS = 256
GLM_ENCODER = dict(depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16, out_hidden_size=1536)
AUDIO_ENCODER = dict(encoder_layers=32, d_model=1280, encoder_attention_heads=20, encoder_ffn_dim=5120)
SHAPES = {
    "qwen2-vl-2b": _qwen2((1536, 8960, 28, 12, 2, 151_936)),
    "qwen2-vl-7b": _qwen2((3584, 18_944, 28, 28, 4, 152_064)),
    "qwen3-vl-2b": _qwen3((2048, 6144, 28, 16, 8, 151_936), 24, 1024, 4096),
    "qwen3-vl-8b": _qwen3((4096, 12_288, 36, 32, 8, 151_936), 27, 1152, 4304),
    "qwen3.5-2b": _qwen3_5(_qwen3((2048, 6144, 24, 8, 2, 248_320), 24, 1024, 4096), 16),
    "qwen3.5-9b": _qwen3_5(_qwen3((4096, 12_288, 32, 16, 4, 248_320), 27, 1152, 4304), 32),
    "gemma3-4b": GEMMA3,
    "glm-ocr": Shape("glm_ocr", (1536, 4608, 16, 16, 8, 59_392), GLM_ENCODER),
    "qwen2-audio-7b": Shape("qwen2_audio", (4096, 11_008, 32, 32, 32, 156_032), AUDIO_ENCODER, cpu_layers=2),
}


def source_of(name: str, folder: Path, full_size: bool) -> str:
    """A Hub name or a folder; a model that was built before is used again."""
    if name == "smolvlm":
        return SMOLVLM
    out = folder / f"{name}-{'full' if full_size else 'few-layers'}"
    if not (out / "built").exists():
        _build(SHAPES[name], out, full_size)
        (out / "built").touch()
    return str(out)


@torch.no_grad()
def _build(shape: Shape, out: Path, full_size: bool) -> None:
    find_build(shape.build)(out)
    config = _config(shape, out, full_size)
    _grow_vocabulary(out / "tokenizer.json", config.text_config.vocab_size)
    generation = tf.GenerationConfig.from_pretrained(out)
    with torch.device("meta"):
        model = getattr(tf, config.architectures[0])(config).to(torch.bfloat16)
    model.to_empty(device="cuda" if full_size and torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    embed_std = 0.5 / getattr(model.get_input_embeddings(), "scalar_embed_scale", 1)
    for name, weight in model.named_parameters():  # unit gain, so that the input decides the output
        if weight.ndim == 1:
            adds_one = type(model.get_submodule(name.rpartition(".")[0])).__name__ in NORMS_THAT_ADD_ONE
            weight.fill_(0 if name.endswith("bias") or adds_one else 1)
        else:
            weight.normal_(std=embed_std if "embed_tokens" in name else weight[0].numel() ** -0.5)
    model.get_output_embeddings().weight[generation.eos_token_id] = 0  # never the best, so lengths are fixed
    model.generation_config = generation
    model.save_pretrained(out)


def _config(shape: Shape, out: Path, full_size: bool):
    config = json.loads((out / "config.json").read_text())
    text = dict(zip(TEXT_FIELDS, shape.text, strict=True))
    share = 1 if full_size else shape.cpu_layers / text["num_hidden_layers"]
    text |= {name: round(text[name] * share) for name in ("num_hidden_layers", "vocab_size")}
    config["text_config"] |= text | {"head_dim": shape.head} | shape.more_text
    for derived in ("layer_types", "max_window_layers"):
        config["text_config"].pop(derived, None)
    if shape.period:
        config["text_config"]["layer_types"] = list(islice(cycle(shape.period), text["num_hidden_layers"]))
    encoder = config.get("audio_config") or config["vision_config"]
    encoder |= {name: round(n * share) if name in ENCODER_DEPTHS else n for name, n in shape.encoder.items()}
    if "vision_config" in config and shape.mrope:
        config["text_config"]["rope_parameters"]["mrope_section"] = list(shape.mrope)
    if encoder.get("deepstack_visual_indexes"):
        encoder["deepstack_visual_indexes"] = [5, 11, 17] if full_size else [0]
    if shape is GEMMA3:
        config["mm_tokens_per_image"] = GEMMA3_IMAGE_TOKENS
        processor = tf.AutoProcessor.from_pretrained(out, image_seq_length=GEMMA3_IMAGE_TOKENS)
        processor.image_processor.size = dict.fromkeys(("height", "width"), encoder["image_size"])
        processor.save_pretrained(out)
    (out / "config.json").write_text(json.dumps(config))
    return tf.AutoConfig.from_pretrained(out)


def _grow_vocabulary(path: Path, size: int) -> None:
    """Whole words, as in the real tokenizers: spelling them out would flatter the prefix cache."""
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for word in re.findall(r"\w+", corpus()):
        vocabulary.setdefault(word, len(vocabulary))
        vocabulary.setdefault(f"Ġ{word}", len(vocabulary))
    vocabulary |= {f"Ġw{index}": index for index in range(len(vocabulary), size)}
    tokenizer["model"]["ignore_merges"] = True
    path.write_text(json.dumps(tokenizer))

"""Random-weight models of real width, stored in bfloat16 as the published ones are. No download.

On a GPU they have the deployed models' full size. On a CPU they keep a share of the layers, and the same
share of the vocabulary and of the encoder, so that time is divided between the parts as in the real one.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as tf

from benchmarks.speed.workloads import corpus
from tests.tiny import builds

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
HEAD = 128


@dataclass(frozen=True)
class Shape:
    build: str  # the tiny build that gives its processor and token ids
    text: tuple[int, ...]  # TEXT_FIELDS
    encoder: dict
    cpu_layers: int = 4
    mrope: tuple[int, ...] = (16, 24, 24)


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


GLM_ENCODER = dict(depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16, out_hidden_size=1536)
AUDIO_ENCODER = dict(encoder_layers=32, d_model=1280, encoder_attention_heads=20, encoder_ffn_dim=5120)
SHAPES = {
    "qwen2-vl-2b": _qwen2((1536, 8960, 28, 12, 2, 151_936)),
    "qwen2-vl-7b": _qwen2((3584, 18_944, 28, 28, 4, 152_064)),
    "qwen3-vl-2b": _qwen3((2048, 6144, 28, 16, 8, 151_936), 24, 1024, 4096),
    "qwen3-vl-8b": _qwen3((4096, 12_288, 36, 32, 8, 151_936), 27, 1152, 4304),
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
    getattr(builds, shape.build)(out)
    config = _config(shape, out, full_size)
    _grow_vocabulary(out / "tokenizer.json", config.text_config.vocab_size)
    generation = tf.GenerationConfig.from_pretrained(out)
    with torch.device("meta"):
        model = getattr(tf, config.architectures[0])(config).to(torch.bfloat16)
    model.to_empty(device="cuda" if full_size and torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    for name, weight in model.named_parameters():  # unit gain, so that the input decides the output
        if weight.ndim == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
        else:
            weight.normal_(std=0.5 if "embed_tokens" in name else weight[0].numel() ** -0.5)
    model.get_output_embeddings().weight[generation.eos_token_id] = 0  # never the best, so lengths are fixed
    model.generation_config = generation
    model.save_pretrained(out)


def _config(shape: Shape, out: Path, full_size: bool):
    config = json.loads((out / "config.json").read_text())
    text = dict(zip(TEXT_FIELDS, shape.text, strict=True))
    share = 1 if full_size else shape.cpu_layers / text["num_hidden_layers"]
    text |= {name: round(text[name] * share) for name in ("num_hidden_layers", "vocab_size")}
    config["text_config"] |= text | {"head_dim": HEAD}
    for derived in ("layer_types", "max_window_layers"):
        config["text_config"].pop(derived, None)
    if "audio_config" in config:
        config["audio_config"] |= shape.encoder | {
            "encoder_layers": round(shape.encoder["encoder_layers"] * share)
        }
    else:
        config["text_config"]["rope_parameters"]["mrope_section"] = list(shape.mrope)
        depth = round(shape.encoder["depth"] * share)
        config["vision_config"] |= shape.encoder | {"depth": depth}
        if "deepstack_visual_indexes" in config["vision_config"]:
            config["vision_config"]["deepstack_visual_indexes"] = [5, 11, 17] if full_size else [0]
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

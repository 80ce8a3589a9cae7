"""An adapter must answer as its merged weights do, whichever names it was saved with, or be refused."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from mmhandlers import EndpointHandler, StartupError
from mmhandlers.checkpoint.adapters import check_adapter
from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.cli.doctor.weights import outline, read_shapes
from tests.inputs import content_of, edit_json, one_request


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    change(weights)
    save_file(weights, path, {"format": "pt"})


def adapt(folder, auto_class, out, **lora):
    """Save a random LoRA alone in `out`, and the same weights merged by peft in its subfolder."""
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=4, init_lora_weights=False, **{"target_modules": ["v_proj"]} | lora
    )
    model = peft.get_peft_model(auto_class.from_pretrained(folder), config)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(out)
    model.merge_and_unload().save_pretrained(out / "merged")
    tf.AutoProcessor.from_pretrained(folder).save_pretrained(out / "merged")


@pytest.mark.parametrize(
    ("build", "auto_class"),
    [
        ("qwen2_vl", tf.AutoModelForImageTextToText),
        ("glm_ocr", tf.AutoModelForImageTextToText),
        ("qwen2_audio", tf.Qwen2AudioForConditionalGeneration),
        ("qwen3_vl_embedding", tf.AutoModel),
        ("qwen3_vl_embedding", tf.AutoModelForImageTextToText),
        ("clip", tf.AutoModel),
    ],
)
def test_an_adapter_only_folder(handler, tiny, tmp_path, build, auto_class):
    adapt(tiny(build), auto_class, tmp_path)
    body = {"inputs": [one_request(build, seed) for seed in range(3)]}
    tuned, merged, base = (
        [content_of(reply) for reply in each(body)]
        for each in (EndpointHandler(tmp_path), EndpointHandler(tmp_path / "merged"), handler(build))
    )
    assert tuned == [pytest.approx(result, abs=1e-4) for result in merged]
    assert tuned != [pytest.approx(result, abs=1e-4) for result in base]


def test_an_adapter_with_missing_weights(tiny, tmp_path):
    adapt(tiny("qwen2_vl"), tf.AutoModelForImageTextToText, tmp_path)
    edit_adapter(tmp_path, lambda weights: weights.popitem())
    with pytest.raises(StartupError, match=r"lacks 1 .*lora_"):
        EndpointHandler(tmp_path)


# How each name starts now, and how it started in transformers 4.51. The first that fits counts.
QWEN_VL = {"model.language_model.": "model.", "model.visual.": "visual."}
WRAPPED = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.": "",
    "lm_head.": "language_model.lm_head.",
}
VISION, AUDIO = tf.AutoModelForImageTextToText, tf.Qwen2AudioForConditionalGeneration
# Each is: class, moves, the config in today's names, and the same config in the old ones.
OLD_ADAPTERS = {
    "qwen2_vl": (
        VISION,
        QWEN_VL,
        dict(
            target_modules=["language_model.layers.0.self_attn.v_proj", "visual.blocks.1.attn.qkv"],
            alpha_pattern={"^model.visual.*": 32},
            modules_to_save=["embed_tokens"],
        ),
        dict(
            target_modules=["model.layers.0.self_attn.v_proj", "visual.blocks.1.attn.qkv"],
            alpha_pattern={"^visual.*": 32},
            modules_to_save=["model.embed_tokens"],
        ),
    ),
    "qwen2_5_vl": (
        VISION,
        QWEN_VL,
        dict(target_modules=r".*language_model.*\.up_proj", modules_to_save=["merger"]),
        dict(target_modules=r"^(model).*\.up_proj", modules_to_save=["visual.merger"]),
    ),
    "qwen2_audio": (
        AUDIO,
        WRAPPED,
        dict(target_modules=r".*language_model.*\.v_proj", modules_to_save=["lm_head"]),
        dict(target_modules=r"^(language_model).*\.v_proj", modules_to_save=["language_model.lm_head"]),
    ),
    "llava": (
        VISION,
        WRAPPED,
        dict(rank_pattern={"vision_tower.*": 2}, alpha_pattern={"language_model.layers.1.*": 32}),
        dict(rank_pattern={"vision_model.*": 2}, alpha_pattern={"language_model.model.layers.1.*": 32}),
    ),
}


def adapt_with_old_names(tiny, build, out):
    auto_class, moves, now, then = OLD_ADAPTERS[build]
    adapt(tiny(build), auto_class, out, **now)

    def rename(weights):
        for key in list(weights):
            name = key.removeprefix("base_model.model.")
            start = next(filter(name.startswith, moves))
            weights[f"base_model.model.{moves[start]}{name.removeprefix(start)}"] = weights.pop(key)

    edit_adapter(out, rename)
    edit_json(out / "adapter_config.json", lambda config: config.update(then))


def check_by_shapes(base, auto_class, folder):
    network = outline(auto_class, tf.AutoConfig.from_pretrained(base), read_shapes(ModelFiles(str(base))), "")
    check_adapter(network, str(folder), read_shapes(ModelFiles(str(folder)), "adapter_model"))


@pytest.mark.parametrize(
    ("build", "task"),
    [
        ("qwen2_vl", "vl-embedding"),
        ("qwen2_5_vl", "vl-chat"),
        ("qwen2_audio", "audio-chat"),
        ("llava", "vl-chat"),
        ("llava", "vl-embedding"),
    ],
)
def test_an_adapter_with_old_names(handler, tiny, tmp_path, build, task):
    adapt_with_old_names(tiny, build, tmp_path)
    body = {"inputs": [one_request("qwen3_vl_embedding" if "embedding" in task else build)]}
    tuned, merged, base = (
        content_of(EndpointHandler(folder, task=task)(body)[0])
        for folder in (tmp_path, tmp_path / "merged", tiny(build))
    )
    assert tuned == pytest.approx(merged, abs=1e-4)
    assert tuned != pytest.approx(base, abs=1e-4)
    check_by_shapes(tiny(build), tf.AutoModel if "embedding" in task else OLD_ADAPTERS[build][0], tmp_path)


LAYER = "base_model.model.model.layers.1.mlp.up_proj"
A, B = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"
FAULTS = {
    r"lacks 2 .*layers\.1\.mlp\.up_proj": lambda weights: (weights.pop(A), weights.pop(B)),
    r"no place for .*layers\.7": lambda weights: weights.update({A.replace(".1.", ".7."): weights[A] + 1}),
    "size mismatch": lambda weights: weights.update({A: weights[A][:2]}),
    "an old and a new name": lambda weights: weights.update(
        {A.replace("layers", "language_model.layers"): weights[A] + 1}
    ),
}


@pytest.mark.parametrize("error", FAULTS)
def test_a_faulty_adapter_with_old_names(tiny, tmp_path, error):
    adapt_with_old_names(tiny, "qwen2_5_vl", tmp_path)
    edit_adapter(tmp_path, FAULTS[error])
    with pytest.raises(StartupError, match=error) as at_start_up:
        EndpointHandler(tmp_path)
    with pytest.raises(StartupError, match=re.escape(str(at_start_up.value))):
        check_by_shapes(tiny("qwen2_5_vl"), VISION, tmp_path)


# A module is imported once, so each load gets a fork of a process that has not met bitsandbytes.
LOAD_EACH = """
import ctypes, json, os, sys, types
from mmhandlers import EndpointHandler

loads = json.loads(sys.argv[1])
EndpointHandler(loads[0][0]).close()  # the forks share its imports
assert "bitsandbytes" not in sys.modules
ctypes.CDLL.has_avx512bf16_cpu = lambda library: True  # the kind of CPU that it fetches a kernel for
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
calls = []
kernels.get_kernel = lambda name, **options: calls.append(name)
for folder, settings in loads:
    if os.fork() == 0:
        EndpointHandler(folder, **settings)
        seen = [calls, "bitsandbytes" in sys.modules, sys.modules["kernels"] is kernels]
        print(json.dumps(seen), flush=True)
        os._exit(0)
    os.wait()
"""


def test_bitsandbytes_fetches_no_code(tiny, tmp_path):
    pytest.importorskip("bitsandbytes")
    base, adapter, stored = tiny("qwen2_vl"), tmp_path / "adapter", tmp_path / "stored"
    adapt(base, VISION, adapter)
    int8 = tf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["model.visual", "lm_head"])
    VISION.from_pretrained(base, quantization_config=int8, device_map="cpu").save_pretrained(stored)
    tf.AutoProcessor.from_pretrained(base).save_pretrained(stored)
    loads = [(str(base), {"quantize": "int8"}), (str(stored), {}), (str(adapter), {})]
    done = subprocess.run(
        [sys.executable, "-c", LOAD_EACH, json.dumps(loads)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},  # a fork has no pool of threads
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.splitlines() == ["[[], true, true]"] * len(loads), done.stderr
    assert "kernels-community" not in done.stderr

"""An adapter must answer as its merged weights do, whichever names it was saved with, or be refused."""

import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from mmhandlers import EndpointHandler, StartupError
from tests.cli.commands import command
from tests.inputs import content_of, edit_json, one_request


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    change(weights)
    save_file(weights, path, {"format": "pt"})


def doctor(folder, base, *options):
    """Its exit status and report, once the adapter is packed with its base model inside."""
    shutil.copytree(base, folder / "base")
    edit_json(folder / "adapter_config.json", lambda config: config.update(base_model_name_or_path="base"))
    assert command("pack", folder, *options)[0] == 0
    return command("doctor", folder)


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
    status, printed = doctor(tmp_path, tiny(build))
    assert status == 0, printed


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
        dict(
            rank_pattern={"vision_tower.*": 2},
            alpha_pattern={"language_model.layers.1.*": 32},
            modules_to_save=["lm_head"],
        ),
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
    status, printed = doctor(tmp_path, tiny(build), "--task", task)
    assert status == 0, printed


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
    status, printed = doctor(tmp_path, tiny("qwen2_5_vl"))
    assert status == 1 and f"FAULT: {' '.join(str(at_start_up.value).split())}" in printed, printed


def test_doctor_matches_a_projectors_adapter_to_its_backbone(tiny_copy):
    from peft import LoraConfig, get_peft_model

    folder = tiny_copy("projector")
    backbone = tf.AutoModelForCausalLM.from_pretrained(folder / "backbone")
    get_peft_model(backbone, LoraConfig(target_modules=["v_proj"])).save_pretrained(folder / "latest/lora")
    assert command("pack", folder)[0] == command("doctor", folder)[0] == 0
    edit_adapter(folder / "latest/lora", lambda weights: weights.popitem())
    assert "lacks 1 of the model's weights" in command("doctor", folder)[1]

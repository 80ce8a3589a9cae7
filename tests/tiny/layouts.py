"""Rewrite what today's transformers saves into the files that the published repos hold."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from tests.inputs import edit_json


def old_rope(config: dict[str, Any]) -> None:
    """Before transformers 5, the base stood apart from the other rotary settings."""
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    if "mrope_section" in rope:
        config["rope_scaling"] = rope


def flat_config(out: Path) -> None:
    """As in Qwen2-VL and 2.5-VL: the decoder's fields at the top, with a window that is not used."""

    def flatten(config: dict[str, Any]) -> None:
        text = config.pop("text_config")
        del text["model_type"], text["layer_types"]
        old_rope(text)
        text["rope_scaling"] = {"type": "mrope", "mrope_section": text["rope_scaling"]["mrope_section"]}
        config |= text | {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 3}
        config["torch_dtype"] = config.pop("dtype")
        vision = config["vision_config"]
        vision.pop("rope_parameters", None)
        vision |= {"in_chans": vision.pop("in_channels"), "spatial_patch_size": vision["patch_size"]}

    edit_json(out / "config.json", flatten)


def sparse_config(out: Path) -> None:
    """As in Qwen2-Audio, which leaves out whatever its decoder's class can work out."""

    def thin(config: dict[str, Any]) -> None:
        text = config["text_config"]
        old_rope(text)
        for name in ("layer_types", "max_window_layers", "hidden_act", "use_sliding_window", "use_cache"):
            del text[name]
        text["sliding_window"] = 32768

    edit_json(out / "config.json", thin)


def split_processor(out: Path) -> None:
    """One file for each part, as before transformers 5."""
    whole = json.loads((out / "processor_config.json").read_text())
    (out / "processor_config.json").unlink()
    files = {
        "image_processor": "preprocessor_config.json",
        "feature_extractor": "preprocessor_config.json",
        "video_processor": "video_preprocessor_config.json",
    }
    for part in files.keys() & whole.keys():
        (out / files[part]).write_text(
            json.dumps(whole[part] | {"processor_class": whole["processor_class"]})
        )


def old_pixel_limits(out: Path, old_size: bool = False) -> None:
    """`min_pixels` and `max_pixels`, which some repos repeat in `size`."""

    def rename(config: dict[str, Any]) -> None:
        size = config.pop("size")
        limits = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        config |= limits | ({"size": limits} if old_size else {})

    edit_json(out / "preprocessor_config.json", rename)


def move_template(out: Path, *names: str) -> None:
    """Keep the template in these JSON files, and not in chat_template.jinja."""
    template = (out / "chat_template.jinja").read_text()
    (out / "chat_template.jinja").unlink()
    for path in (out / name for name in names):
        others = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(others | {"chat_template": template}))


def qwen_tokenizer(out: Path) -> None:
    """Name Qwen's own class, which builds its pipeline anew and keeps only some of tokenizer.json."""
    edit_json(out / "tokenizer_config.json", lambda config: config.update(tokenizer_class="Qwen2Tokenizer"))


def qwen2_processor(out: Path, old_size: bool = False) -> None:
    """Qwen2-VL's and 2.5-VL's files. Video has none, and takes the limits of images."""
    split_processor(out)
    (out / "video_preprocessor_config.json").unlink()
    old_pixel_limits(out, old_size)
    move_template(out, "chat_template.json", "tokenizer_config.json")


def qwen3_search_files(out: Path) -> None:
    """Qwen3-VL's embedder and reranker, without the card and modules.json that a fine-tune may lose."""

    def age(config: dict[str, Any]) -> None:
        old_rope(config["text_config"])
        config["text_config"]["max_position_embeddings"] = 262_144

    edit_json(out / "config.json", age)
    split_processor(out)
    old_pixel_limits(out)
    qwen_tokenizer(out)


def tie_output_layer(out: Path) -> None:
    """As in the smallest sizes. The step counter is lost, so its answers do not end by themselves."""
    weights = _weights(out)
    del weights["lm_head.weight"]
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    edit_json(out / "config.json", lambda config: config.update(tie_word_embeddings=True))


def multi_token_layer(out: Path) -> None:
    """GLM-OCR stores a layer that predicts further tokens. transformers knows it by its number."""
    weights = _weights(out)
    first, extra = "model.language_model.layers.0.", "model.language_model.layers.16."
    weights |= {name.replace(first, extra): weights[name].clone() for name in weights if first in name}
    weights[f"{extra}shared_head.head.weight"] = weights["lm_head.weight"].clone()
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    edit_json(out / "config.json", lambda config: config["text_config"].update(num_nextn_predict_layers=1))


def _weights(out: Path) -> dict[str, Any]:
    return {name: weight.clone() for name, weight in load_file(out / "model.safetensors").items()}

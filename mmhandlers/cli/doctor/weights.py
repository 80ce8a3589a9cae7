"""Check weight files by their headers alone, in a folder or on the Hub."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from safetensors import SafetensorError, safe_open

from mmhandlers.checkpoint.files import INDEX_FILE, ModelFiles
from mmhandlers.checkpoint.strictness import loading, refuse_missing
from mmhandlers.errors import StartupError

Shapes = dict[str, list[int]]

LFS_POINTER = b"version https://git-lfs"
LARGEST_POINTER = 1024


def refuse_pointers(folder: Path) -> None:
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    pointers = [
        name.as_posix()
        for name in names
        if not name.parts[0].startswith(".")
        and (folder / name).stat().st_size <= LARGEST_POINTER
        and (folder / name).read_bytes().startswith(LFS_POINTER)
    ]
    if pointers:
        raise StartupError(
            f"Git LFS pointers stand in place of {len(pointers)} of the files: {', '.join(pointers[:3])}. "
            "Run `git lfs pull`, or fetch the model with `hf download`."
        )


def read_shapes(files: ModelFiles, stem: str = "model") -> Shapes:
    """The tensors of `stem`.safetensors, or of its shards."""
    index = files.json(INDEX_FILE).get("weight_map", {}) if stem == "model" else {}
    single = f"{stem}.safetensors"
    names = [single] if _holds(files, single) else sorted(set(index.values()))
    if not names:
        pickles = (
            ("pytorch_model.bin", "pytorch_model.bin.index.json") if stem == "model" else (f"{stem}.bin",)
        )
        if any(_holds(files, name) for name in pickles):
            raise StartupError(
                f"{files.source} has only .bin weights, which transformers refuses on the host's torch "
                "2.5.1. Load the model and call save_pretrained, which writes safetensors."
            )
        listing = f", nor a {INDEX_FILE} that lists its shards" if stem == "model" else ""
        raise StartupError(f"{files.source} has no {single}{listing}. Add the model's weights.")
    if missing := [name for name in names if not _holds(files, name)]:
        raise StartupError(
            f"{files.source} lacks {len(missing)} of its {len(names)} shards: {', '.join(missing[:3])}. "
            "Download the model again."
        )
    return {key: shape for name in names for key, shape in _header(files, name).items()}


def _holds(files: ModelFiles, name: str) -> bool:
    if files.folder:
        return (files.folder / name).is_file()
    with loading(f"{name} of {files.source}"):
        return HfApi().file_exists(files.source, name)


def _header(files: ModelFiles, name: str) -> Shapes:
    if not files.folder:
        with loading(f"the header of {name} in {files.source}"):
            tensors = HfApi().parse_safetensors_file_metadata(files.source, name).tensors
        return {key: tensor.shape for key, tensor in tensors.items()}
    try:
        with safe_open(files.folder / name, "numpy") as weights:
            return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise StartupError(
            f"{files.folder / name} is cut short or damaged ({error}). Download it again."
        ) from None


def outline(auto_class: Any, config: Any, shapes: Shapes, source: str, unused: Collection[str] = ()) -> Any:
    """The network with tensors that hold no data. transformers' own loader matches the names to it."""
    with loading(f"the weights of {source}"), torch.device("meta"):
        network, found = type(auto_class.from_config(config, trust_remote_code=False)).from_pretrained(
            None,
            config=config,
            state_dict={name: torch.empty(shape) for name, shape in shapes.items()},
            device_map="meta",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if found["mismatched_keys"]:
        name, stored, expected = min(found["mismatched_keys"])
        raise StartupError(
            f"In {source}, {name} has the shape {list(stored)}, but config.json makes it {list(expected)}. "
            "Use the config that was saved with these weights."
        )
    refuse_missing(source, set(found["missing_keys"]) - set(unused))
    return network

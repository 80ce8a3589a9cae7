"""Where a model's files are: a folder, or a repo on the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from mmhandlers.errors import StartupError

WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


def holds_weights(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in WEIGHT_PATTERNS)


@dataclass(frozen=True)
class ModelFiles:
    source: str

    @property
    def folder(self) -> Path | None:
        return Path(self.source) if Path(self.source).is_dir() else None

    def path(self, name: str) -> Path | None:
        """A file of the model, downloaded if need be; None when the model has no such file."""
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            return Path(hf_hub_download(self.source, name))
        except EntryNotFoundError:  # also when the Hub is out of reach and the file is not in the cache
            return None
        except Exception as error:
            raise StartupError(
                f"'{self.source}' is not a folder, nor a readable repo on the Hub ({type(error).__name__}). "
                "Check the name, and set HF_TOKEN if the repo is private or gated."
            ) from error

    def text(self, name: str) -> str:
        path = self.path(name)
        return path.read_text(encoding="utf-8", errors="replace") if path else ""

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise StartupError(f"{name} in {self.source} is not valid JSON: {error}.") from None

    def base(self) -> "ModelFiles":
        """The model that an adapter-only repo was tuned from; otherwise this model itself."""
        adapter = self.json("adapter_config.json")
        if not adapter or (self.folder and any(self.folder.glob("model*.safetensors"))):
            return self
        if not adapter.get("base_model_name_or_path"):
            raise StartupError(
                f"{self.source} holds only an adapter. Name the model it was tuned from in "
                "'base_model_name_or_path' in adapter_config.json."
            )
        return self.beside(adapter["base_model_name_or_path"])

    def beside(self, name: str) -> "ModelFiles":
        """Another model that this one names: a path inside its folder, any other path, or a Hub repo."""
        inside = self.folder and self.folder / name
        return ModelFiles(str(inside) if inside and inside.is_dir() else name)

"""Find a checkpoint folder and read its projector_spec.json."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.errors import StartupError

WEIGHTS_FILE = "projector.pt"
SPEC_FILE = "projector_spec.json"
DEFAULT_BACKBONES = {"laguna": "poolside/Laguna-XS.2", "llama": "meta-llama/Llama-3.2-3B-Instruct"}


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    input_dim: PositiveInt
    embedding_dim: PositiveInt
    hidden_dim: PositiveInt
    model_id: str
    backbone: Literal["laguna", "llama", "hf"] = "laguna"
    projector: Literal["mlp", "resampler"] = "mlp"
    visual_tokens: PositiveInt = 64
    encoder: Literal["hf", "pil"] = "hf"
    encoder_id: str = ""
    max_tiles: PositiveInt = 4
    patch_px: PositiveInt = 32

    @property
    def backbone_id(self) -> str:
        return self.model_id or DEFAULT_BACKBONES.get(self.backbone, "")


def variable(name: str) -> str:
    return os.environ.get(f"LAGUNA_{name}", "").strip()


def holds_checkpoint(folder: Path) -> bool:
    return next(folder.rglob(WEIGHTS_FILE), None) is not None


def find_checkpoint(root: Path) -> Path:
    named = variable("CHECKPOINT_PATH")
    candidates = [root / named.strip("/")] if named else [root / "latest", root]
    for folder in candidates:
        if (folder / WEIGHTS_FILE).is_file() and (folder / SPEC_FILE).is_file():
            return folder
    found = sorted(root.rglob(WEIGHTS_FILE), key=lambda path: path.stat().st_mtime)
    if named:
        others = ", ".join(path.parent.relative_to(root).as_posix() for path in found) or "none"
        raise StartupError(
            f"LAGUNA_CHECKPOINT_PATH is '{named}', but that folder does not hold both {WEIGHTS_FILE} and "
            f"{SPEC_FILE}. Checkpoints in {root}: {others}."
        )
    if not found or not (found[-1].parent / SPEC_FILE).is_file():
        raise StartupError(f"No folder in {root} holds a checkpoint: {WEIGHTS_FILE} beside {SPEC_FILE}.")
    return found[-1].parent


def read_spec(folder: Path) -> Spec:
    values = ModelFiles(str(folder)).json(SPEC_FILE)
    values |= {name: variable(name.upper()) for name in ("model_id", "backbone") if variable(name.upper())}
    try:
        spec = Spec(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problems = "; ".join(f"'{problem['loc'][0]}': {problem['msg']}" for problem in error.errors())
        raise StartupError(f"Invalid {folder / SPEC_FILE}: {problems}.") from None
    if not spec.backbone_id:
        raise StartupError(
            f"{folder / SPEC_FILE} names no language model. Set 'model_id', or LAGUNA_MODEL_ID."
        )
    if spec.encoder == "hf" and not spec.encoder_id:
        raise StartupError(f"{folder / SPEC_FILE} names no image encoder. Set 'encoder_id'.")
    return spec

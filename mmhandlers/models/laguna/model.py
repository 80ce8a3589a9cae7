"""The encoder, the projector and the language model, put together."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from mmhandlers.checkpoint.adapters import apply_adapter
from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.checkpoint.placement import Placement, choose_device, choose_placement
from mmhandlers.checkpoint.strictness import loading
from mmhandlers.errors import StartupError
from mmhandlers.models.family import Family, ModelKind
from mmhandlers.models.laguna.encoders import PixelStatistics, VisionTower
from mmhandlers.models.laguna.projectors import load_projector
from mmhandlers.models.laguna.prompts import ProjectorPrompts
from mmhandlers.models.laguna.spec import SPEC_FILE, WEIGHTS_FILE, Spec, find_checkpoint, read_spec, variable
from mmhandlers.network.decoder import Decoder
from mmhandlers.network.model import Model
from mmhandlers.processing.builder import Inputs
from mmhandlers.processing.positions import Medium

logger = logging.getLogger(__name__)


class Laguna(Family):
    name = "Laguna Vision"
    kinds = ("projector",)
    task = "projector-vqa"
    has_fast_path = tested_with_media = True
    backbones = ("llama",)

    def load(self, checkpoint: Checkpoint, kind: ModelKind) -> Model:
        return LagunaVision(checkpoint, self)


class LagunaVision(Model):
    builder: ProjectorPrompts

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        with loading(checkpoint.files.source):
            root = checkpoint.files.folder or Path(snapshot_download(checkpoint.files.source))
        folder = find_checkpoint(root)
        self.spec = read_spec(folder)
        projector = load_projector(folder / WEIGHTS_FILE, self.spec)  # first, as it fails fastest
        files = ModelFiles(str(root))
        backbone = _backbone(replace(checkpoint, files=files.beside(self.spec.backbone_id)))
        network = backbone.network(transformers.AutoModelForCausalLM)
        if (folder / "lora").is_dir():
            network = apply_adapter(network, str(folder / "lora"))
        self.encoder = _encoder(self.spec, backbone, files)
        super().__init__(ProjectorPrompts(backbone, self.spec, self.encoder), network, family)
        self.embeddings = network.get_input_embeddings()
        self.projector = projector.to(self.embeddings.weight.device)
        self.builder.source, self.builder.checkpoint_name = (
            checkpoint.files.source,
            folder.relative_to(root).as_posix(),
        )
        self.builder.stored = sorted(
            (folder / WEIGHTS_FILE, folder / SPEC_FILE, *folder.glob("lora/adapter_model.*"))
        )
        self.builder.rows_per_tile = self._check_widths()
        logger.info("Projector checkpoint %s, on %s", folder, backbone.files.source)

    def _check_widths(self) -> int:
        inputs = self.builder.tile(Image.new("RGB", (64, 64)), max_tiles=1)
        with torch.inference_mode():
            features = self.features(inputs)
        found = {"input_dim": features.shape[1], "embedding_dim": self.embeddings.weight.shape[1]}
        for name, width in found.items():
            if getattr(self.spec, name) != width:
                raise StartupError(
                    f"The projector's {name} is {getattr(self.spec, name)}, but the models around it "
                    f"need {width}. Check 'encoder_id' and 'model_id' in the spec, and LAGUNA_MODEL_ID."
                )
        return len(features) // len(inputs["tile_positions"])

    def make_decoder(self) -> Decoder:
        return _ProjectedDecoder(self)

    def features(self, tile_inputs: Inputs) -> torch.Tensor:
        """[tiles * rows, input_dim]: each row of each tile, followed by its tile's position."""
        inputs = dict(tile_inputs)
        positions = inputs.pop("tile_positions")
        rows = self.encoder.features(inputs)
        positions = positions.to(rows.device)[:, None].expand(-1, rows.shape[1], -1)
        return torch.cat([rows, positions], dim=-1).flatten(0, 1)

    def visual_embeddings(self, inputs: Inputs) -> list[torch.Tensor]:
        """[visual tokens, embedding_dim] for each prompt of a batch."""
        tile_inputs = {
            name: inputs[name] for name in inputs.keys() - {"input_ids", "attention_mask", "tile_counts"}
        }
        features = self.features(tile_inputs).to(self.embeddings.weight.device)
        images = features.split((inputs["tile_counts"] * self.builder.rows_per_tile).tolist())
        return [self.projector(image).to(self.embeddings.weight.dtype) for image in images]

    def generate(self, inputs: Inputs, **controls: Any) -> None:
        device = self.embeddings.weight.device
        embeddings = self.embeddings(inputs["input_ids"].to(device))
        starts = inputs["attention_mask"].argmax(dim=1).tolist()
        for row, (start, visual) in enumerate(zip(starts, self.visual_embeddings(inputs), strict=True)):
            embeddings[row, start : start + len(visual)] = visual
        self.network.generate(
            inputs_embeds=embeddings, attention_mask=inputs["attention_mask"].to(device), **controls
        )


class _ProjectedDecoder(Decoder):
    def __init__(self, model: LagunaVision) -> None:
        super().__init__(model.network, model.place, model.family)
        self.model = model

    def media_of(self, inputs: Inputs) -> list[Medium]:
        image = {name: inputs[name] for name in inputs.keys() - {"input_ids", "attention_mask"}}
        return [Medium.of(image, torch.arange(self.model.builder.visual_tokens(int(inputs["tile_counts"]))))]

    def features(self, inputs: Inputs, counts: Sequence[int]) -> Sequence[torch.Tensor]:
        return [embeddings[None] for embeddings in self.model.visual_embeddings(inputs)]


def _backbone(checkpoint: Checkpoint) -> Checkpoint:
    settings = checkpoint.settings
    if settings.device != "auto" or not variable("DEVICE"):
        return checkpoint
    return replace(checkpoint, placement=choose_placement(variable("DEVICE"), settings.dtype))


def _encoder(spec: Spec, backbone: Checkpoint, files: ModelFiles) -> PixelStatistics | VisionTower:
    if spec.encoder == "pil":
        return PixelStatistics(spec.patch_px)
    named = variable("VISION_DEVICE")
    device = choose_device(named) if named not in ("", "auto") else backbone.placement.device
    # float32, as the projector was trained on; the encoder is small beside the language model.
    return VisionTower(
        replace(
            backbone,
            files=files.beside(spec.encoder_id),
            placement=Placement(device, torch.float32),
            quantize=None,
        )
    )

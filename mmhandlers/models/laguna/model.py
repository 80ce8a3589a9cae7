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
from mmhandlers.errors import InputError, StartupError
from mmhandlers.media.loading import Intake
from mmhandlers.media.parts import Message, Picture, Text, naming, parts_of
from mmhandlers.models.laguna.encoders import PixelStatistics, VisionTower
from mmhandlers.models.laguna.projectors import load_projector
from mmhandlers.models.laguna.spec import WEIGHTS_FILE, Spec, find_checkpoint, read_spec, variable
from mmhandlers.models.laguna.tiles import LONGEST_GRID_SIDE, cut_tiles
from mmhandlers.network.decoder import Decoder
from mmhandlers.processing.builder import Inputs, Model, Prompt
from mmhandlers.processing.control_tokens import ControlTokens
from mmhandlers.processing.jobs import Generate, Job, Sampling
from mmhandlers.processing.positions import Medium
from mmhandlers.processing.sizing import pad_to, shrink

logger = logging.getLogger(__name__)

ANSWER_PROBE = "\ufdd1"


class LagunaVision(Model):
    """A prompt's `input_ids` open with one stand-in token for each visual embedding."""

    intake = Intake(("image",))
    answers_text = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        with loading(checkpoint.files.source):
            root = checkpoint.files.folder or Path(snapshot_download(checkpoint.files.source))
        folder = find_checkpoint(root)
        self.checkpoint_name = folder.relative_to(root).as_posix()
        self.spec = read_spec(folder)
        projector = load_projector(folder / WEIGHTS_FILE, self.spec)  # first, as it fails fastest
        files = ModelFiles(str(root))
        backbone = _backbone(replace(checkpoint, files=files.beside(self.spec.backbone_id)))
        network = backbone.network(transformers.AutoModelForCausalLM)
        if (folder / "lora").is_dir():
            network = apply_adapter(network, str(folder / "lora"))
        super().__init__(network, backbone.processor(transformers.AutoTokenizer), checkpoint.files.source)
        self.embeddings = network.get_input_embeddings()
        self.projector = projector.to(self.embeddings.weight.device)
        self.encoder = _encoder(self.spec, backbone, files)
        self.rows_per_tile = self._check_widths()
        self.control = ControlTokens(self.tokenizer)
        self.end_of_turn = self._find_end_of_turn()
        logger.info("Projector checkpoint %s, on %s", folder, backbone.files.source)

    def _check_widths(self) -> int:
        inputs = self._tile(Image.new("RGB", (64, 64)), max_tiles=1)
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

    def _find_end_of_turn(self) -> tuple[str, ...]:
        """What the template writes after an answer. Laguna's generation config does not stop there."""
        if not self.tokenizer.chat_template:
            return ()
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ANSWER_PROBE}]
        _, found, closing = self.tokenizer.apply_chat_template(turns, tokenize=False).partition(ANSWER_PROBE)
        if not found or not closing.split():
            return ()
        marker = closing.split()[0]
        first, *_ = self.tokenizer(marker, add_special_tokens=False)["input_ids"]
        if first in self.tokenizer.added_tokens_decoder:
            self.stop_ids.add(first)
        return (marker,)

    def warm_up_jobs(self) -> list[Job]:
        turn = Message("user", (Picture.of(Image.new("RGB", (64, 64))), Text("Hello")))
        return [Generate((turn,), Sampling(max_new_tokens=2, temperature=0))]

    def encode(self, job: Job) -> Prompt:
        pictures = parts_of(job.messages, Picture)
        if len(pictures) != 1 or not isinstance(job, Generate):
            raise InputError("A projector checkpoint answers about exactly one image.")
        with naming(pictures[0].field):
            cap = pictures[0].sizing.max_pixels
            image = shrink(pictures[0].render(cap), cap)
        # Every tile costs the same, the global one too.
        affordable = cap // self.encoder.tile_pixels - 1 if cap else self.spec.max_tiles
        inputs = self._tile(image, max(1, min(self.spec.max_tiles, affordable)))
        tiles = len(inputs["tile_positions"])
        text = self._write(job)
        self.measure_text(text, job)
        # Special tokens are added even where that doubles the template's own: training did the same.
        ids = [self.pad_id] * self.visual_tokens(tiles) + self.tokenizer(text, verbose=False)["input_ids"]
        inputs |= {
            "input_ids": torch.tensor([ids]),
            "attention_mask": torch.ones(1, len(ids), dtype=torch.long),
            "tile_counts": torch.tensor([tiles]),
        }
        if job.sampling.schema is None:
            job = replace(job, sampling=replace(job.sampling, stop=job.sampling.stop + self.end_of_turn))
        return self.complete(Prompt(inputs, given={"images": [list(image.size)], "tiles": [tiles]}), job)

    def visual_tokens(self, tiles: int) -> int:
        return self.spec.visual_tokens if self.spec.projector == "resampler" else tiles * self.rows_per_tile

    def make_decoder(self) -> Decoder:
        return _ProjectedDecoder(self)

    def _write(self, job: Generate) -> str:
        turns = [
            {
                "role": turn.role,
                "content": self.control.hide("".join(part.text for part in parts_of((turn,), Text))),
            }
            for turn in job.messages
        ]
        if self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        return "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns) + "Assistant:"

    def _tile(self, image: Image.Image, max_tiles: int) -> Inputs:
        tiles = cut_tiles(*image.size, max_tiles)
        if any(left == right or top == bottom for left, top, right, bottom in (tile.box for tile in tiles)):
            return self._tile(pad_to(image, LONGEST_GRID_SIDE, LONGEST_GRID_SIDE), max_tiles)
        inputs = self.encoder.prepare([image.crop(tile.box) for tile in tiles], tiles)
        return inputs | {"tile_positions": torch.tensor([tile.position for tile in tiles])}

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
        images = features.split((inputs["tile_counts"] * self.rows_per_tile).tolist())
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

    def penalised_prompt_tokens(self, prompt: Prompt) -> list[int]:
        return []  # generate() sees no prompt ids when it is given embeddings


class _ProjectedDecoder(Decoder):
    def __init__(self, model: LagunaVision) -> None:
        super().__init__(model.network, model.place)
        self.model = model

    def media_of(self, inputs: Inputs) -> list[Medium]:
        image = {name: inputs[name] for name in inputs.keys() - {"input_ids", "attention_mask"}}
        return [Medium.of(image, torch.arange(self.model.visual_tokens(int(inputs["tile_counts"]))))]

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

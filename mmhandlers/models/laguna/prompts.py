"""A prompt whose `input_ids` open with one stand-in token for each visual embedding."""

import hashlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.errors import InputError
from mmhandlers.media.allowance import until_shrunk
from mmhandlers.media.loading import Intake
from mmhandlers.media.notes import notes_of
from mmhandlers.media.parts import Message, Picture, Text, naming, parts_of
from mmhandlers.models.laguna.encoders import PixelStatistics, VisionTower
from mmhandlers.models.laguna.spec import Spec
from mmhandlers.models.laguna.tiles import LONGEST_GRID_SIDE, cut_tiles
from mmhandlers.processing.builder import Inputs, Prompt, PromptBuilder
from mmhandlers.processing.control_tokens import ControlTokens
from mmhandlers.processing.jobs import Generate, Job, Sampling
from mmhandlers.processing.legibility import picture_warnings
from mmhandlers.processing.sizing import pad_to, shrink

ANSWER_PROBE = "\ufdd1"


class ProjectorPrompts(PromptBuilder):
    intake = Intake(("image",))
    answers_text = False
    checkpoint_name: str
    stored: list[Path]  # the checkpoint's own files
    rows_per_tile: int  # known once the encoder has run

    def __init__(self, backbone: Checkpoint, spec: Spec, encoder: PixelStatistics | VisionTower) -> None:
        super().__init__(backbone, backbone.processor(transformers.AutoTokenizer))
        self.spec = spec
        self.encoder = encoder
        self.control = ControlTokens(self.tokenizer)
        self.end_of_turn = self._find_end_of_turn()

    def digest(self) -> str:
        return "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in self.stored)

    def _find_end_of_turn(self) -> tuple[str, ...]:
        """Find what the template writes after an answer. Laguna's generation config does not stop there."""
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
        cap = pictures[0].sizing.max_pixels
        with naming(pictures[0].field), until_shrunk():
            decoded = pictures[0].render(cap)
            image = shrink(decoded, cap)
        # Every tile costs the same, the global one too.
        affordable = cap // self.encoder.tile_pixels - 1 if cap else self.spec.max_tiles
        inputs = self.tile(image, max(1, min(self.spec.max_tiles, affordable)))
        tiles = len(inputs["tile_positions"])
        scale = min(
            image.width / decoded.width, math.sqrt(tiles * self.encoder.tile_pixels / math.prod(decoded.size))
        )
        warnings = picture_warnings(pictures[0], notes_of(decoded), decoded.size, scale)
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
        given: dict[str, list[Any]] = {"images": [list(image.size)], "tiles": [tiles]}
        return self.complete(Prompt(inputs, given=given, warnings=warnings), job)

    def visual_tokens(self, tiles: int) -> int:
        return self.spec.visual_tokens if self.spec.projector == "resampler" else tiles * self.rows_per_tile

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

    def tile(self, image: Image.Image, max_tiles: int) -> Inputs:
        tiles = cut_tiles(*image.size, max_tiles)
        if any(left == right or top == bottom for left, top, right, bottom in (tile.box for tile in tiles)):
            return self.tile(pad_to(image, LONGEST_GRID_SIDE, LONGEST_GRID_SIDE), max_tiles)
        inputs = self.encoder.prepare([image.crop(tile.box) for tile in tiles], tiles)
        return inputs | {"tile_positions": torch.tensor([tile.position for tile in tiles])}

    def penalised_prompt_tokens(self, prompt: Prompt) -> list[int]:
        return []  # generate() sees no prompt ids when it is given embeddings

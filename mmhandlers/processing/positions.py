"""Take a processor's output apart into tokens and single media, so that each can be cached."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from mmhandlers.errors import InferenceError

Key = int | bytes  # what stands at one place of a prompt: a token, or a piece of the medium with this digest
Piece = tuple[dict[str, torch.Tensor], int]  # one medium's inputs, and how many tokens it takes
WAY_OUT = "Set MMHANDLERS_FAST_PATH=false."
PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Medium:
    """One image, tile, video or audio clip."""

    inputs: dict[str, torch.Tensor]
    places: torch.Tensor  # its tokens' indices in the prompt
    digest: bytes

    @classmethod
    def of(cls, inputs: dict[str, torch.Tensor], places: torch.Tensor) -> "Medium":
        # The very tensors that the encoder gets, so every option that matters is in the digest.
        digest = hashlib.sha256()
        for name, value in sorted(inputs.items()):
            digest.update(f"{name}{value.dtype}{tuple(value.shape)}".encode())
            digest.update(value.contiguous().numpy().data)
        return cls(inputs, places, digest.digest())


@dataclass(frozen=True)
class Positions:
    """Where each token and medium of a prompt stands."""

    ids: torch.Tensor  # [length]
    coordinates: torch.Tensor  # [length], or [3, length] for time, height and width
    media: list[Medium]
    keys: list[Key]

    @classmethod
    def of(cls, ids: torch.Tensor, coordinates: torch.Tensor, media: list[Medium]) -> "Positions":
        keys: list[Key] = ids.tolist()
        for medium in media:
            for place in medium.places.tolist():
                keys[place] = medium.digest
        return cls(ids, coordinates, media, keys)

    @property
    def next_position(self) -> int:
        return int(self.coordinates[..., -1].max()) + 1


def token_name(inputs: dict[str, Any]) -> str:
    """The entry of a config that names the placeholder of these media."""
    kind = "audio" if "input_features" in inputs else "video" if "video_grid_thw" in inputs else "image"
    return f"{kind}_token_id"


def place_media(inputs: dict[str, Any], pieces: Iterable[Piece], config: Any) -> list[Medium]:
    """Give each piece its placeholders. Raises if an input is in no piece, as the model would not see it."""
    pieces, media = list(pieces), list[Medium]()
    if lost := inputs.keys() - {*PER_TOKEN, *(name for own, _ in pieces for name in own)}:
        raise InferenceError(f"The fast path cannot place this model's {', '.join(sorted(lost))}. {WAY_OUT}")
    for token, group in groupby(pieces, lambda piece: token_name(piece[0])):
        owns, counts = zip(*group, strict=True)
        places = (inputs["input_ids"][0] == getattr(config, token)).nonzero()[:, 0]
        if len(places) != sum(counts):
            raise InferenceError(
                f"The fast path found {len(places)} placeholders for media of {sum(counts)} tokens. {WAY_OUT}"
            )
        media += map(Medium.of, owns, places.split(counts))
    return media


def grids(inputs: dict[str, Any], config: Any) -> Iterator[Piece]:
    """Split images and videos that are rows of patches, each with its grid."""
    for pixels, grid in (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")):
        if grid not in inputs:
            continue
        # A video's positions may depend on its pace, so that must count in its digest.
        facts = inputs.keys() & ({grid, "second_per_grid_ts"} if "video" in grid else {grid})
        for index, patches in enumerate(inputs[pixels].split(inputs[grid].prod(dim=1).tolist())):
            own = {pixels: patches} | {name: inputs[name][index : index + 1] for name in facts}
            yield own, len(patches) // config.vision_config.spatial_merge_size**2


def tiles(inputs: dict[str, Any], tokens: int) -> Iterator[Piece]:
    """Split images or tiles of one size, each a row of `pixel_values` that takes so many tokens."""
    for pixels in inputs["pixel_values"].split(1) if "pixel_values" in inputs else ():
        yield {"pixel_values": pixels}, tokens


def tokens_per_tile(inputs: dict[str, Any], config: Any) -> int:
    """Share the placeholders among the tiles, for a model whose config does not reliably give the number."""
    placeholders = int((inputs["input_ids"] == config.image_token_id).sum())
    return placeholders // len(inputs["pixel_values"]) if "pixel_values" in inputs else 0

"""Take a processor's output apart into tokens and single media, so that each can be cached."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

Key = int | bytes  # what stands at one place of a prompt: a token, or a piece of the medium with this digest
Piece = tuple[dict[str, torch.Tensor], int]  # one medium's inputs, and how many tokens it takes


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
class Layout:
    ids: torch.Tensor  # [length]
    positions: torch.Tensor  # [length], or [3, length] for time, height and width
    media: list[Medium]
    keys: list[Key]

    @classmethod
    def of(cls, ids: torch.Tensor, positions: torch.Tensor, media: list[Medium]) -> "Layout":
        keys: list[Key] = ids.tolist()
        for medium in media:
            for place in medium.places.tolist():
                keys[place] = medium.digest
        return cls(ids, positions, media, keys)

    @property
    def next_position(self) -> int:
        return int(self.positions[..., -1].max()) + 1


def split_media(inputs: dict[str, Any], base: Any) -> list[Medium]:
    """`base` is the network without its output layer."""
    config, media = base.config, []
    for token, pieces in (
        ("image_token_id", _images(inputs, base)),
        ("video_token_id", _grids(inputs, "pixel_values_videos", "video_grid_thw", config)),
        ("audio_token_id", _clips(inputs, base)),
    ):
        if found := list(pieces):
            places = (inputs["input_ids"][0] == getattr(config, token)).nonzero()[:, 0]
            groups = places.split([count for _, count in found])  # raises unless they add up
            media += [Medium.of(own, group) for (own, _), group in zip(found, groups, strict=True)]
    return media


def _images(inputs: dict[str, Any], base: Any) -> Iterator[Piece]:
    if "pixel_attention_mask" not in inputs:
        yield from _grids(inputs, "pixel_values", "image_grid_thw", base.config)
        return
    # Idefics3: [1, tiles, 3, height, width], and each tile is encoded alone.
    for pixels, mask in zip(
        inputs["pixel_values"].split(1, 1), inputs["pixel_attention_mask"].split(1, 1), strict=True
    ):
        yield {"pixel_values": pixels, "pixel_attention_mask": mask.bool()}, base.image_seq_len


def _grids(inputs: dict[str, Any], pixels_name: str, grid_name: str, config: Any) -> Iterator[Piece]:
    if grid_name not in inputs:
        return
    grids = inputs[grid_name]
    # Qwen2.5-VL's positions depend on this, so it must count in a video's digest.
    pace = inputs.get("second_per_grid_ts") if grid_name == "video_grid_thw" else None
    for index, patches in enumerate(inputs[pixels_name].split(grids.prod(dim=1).tolist())):
        own = {pixels_name: patches, grid_name: grids[index : index + 1]}
        if pace is not None:
            own["second_per_grid_ts"] = pace[index : index + 1]
        yield own, len(patches) // config.vision_config.spatial_merge_size**2


def _clips(inputs: dict[str, Any], base: Any) -> Iterator[Piece]:
    if "input_features" not in inputs:
        return
    for spectrum, mask in zip(
        inputs["input_features"].split(1), inputs["feature_attention_mask"].split(1), strict=True
    ):
        _, tokens = base.audio_tower._get_feat_extract_output_lengths(mask.sum())
        yield {"input_features": spectrum, "feature_attention_mask": mask}, int(tokens)

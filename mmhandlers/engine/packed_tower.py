"""Run a vision tower that takes a grid of patches on many media at once, with no read-back from the GPU.

The tower stays transformers' own. What it derives from the grid is worked out on the host, and its
attention gets all the media in one call.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear
from transformers import AttentionInterface, vision_utils

from mmhandlers.engine.attention.varlen import Lengths
from mmhandlers.engine.kernels.table import Kernel
from mmhandlers.engine.transfers import Transfers
from mmhandlers.network.decoder import Decoder
from mmhandlers.network.overrides import configured
from mmhandlers.processing.positions import Medium

NAME = "mmhandlers_flash_varlen"  # with "flash" in its name, an attention is given the media's bounds


class _Attention:
    """That of one call. Qwen2.5-VL's blocks take turns between two sets of bounds."""

    def __init__(self, kernel: Kernel, transfers: Transfers) -> None:
        self.kernel = kernel
        self.upload = transfers.upload
        self._lengths: dict[torch.Tensor, Lengths] = {}

    def __call__(self, states: Sequence[torch.Tensor], bounds: torch.Tensor, scale: float) -> torch.Tensor:
        if bounds not in self._lengths:
            counts = np.diff(bounds.numpy()).tolist()
            self._lengths[bounds] = Lengths.of(counts, counts, self.upload)
        return self.kernel(
            *(each[0].transpose(0, 1) for each in states), self._lengths[bounds], False, scale
        )[None]


_attention: ContextVar[_Attention] = ContextVar("tower_attention")


def _attend(module: Any, *states: torch.Tensor, **named: Any) -> tuple[torch.Tensor, None]:
    return _attention.get()(states, named["cu_seq_lens_q"], named["scaling"]), None


AttentionInterface.register(NAME, _attend)


def packed_features(
    decoder: Decoder, media: list[Medium], kernel: Kernel, transfers: Transfers
) -> Sequence[torch.Tensor]:
    """Encode media, as `Decoder.features` does."""
    tower = decoder.base.visual
    is_video = "video_grid_thw" in media[0].inputs
    pixels, grid = (
        ("pixel_values_videos", "video_grid_thw") if is_video else ("pixel_values", "image_grid_thw")
    )
    grids = torch.cat([medium.inputs[grid] for medium in media])
    # Not through pinned memory, which torch would keep: a page's pixels are 100 MB.
    patches = torch.cat([medium.inputs[pixels].to(transfers.device).to(tower.dtype) for medium in media])
    derived = _derived_from(grids, tower, transfers)
    token = _attention.set(_Attention(kernel, transfers))
    embed = tower.patch_embed
    if type(embed.proj) is torch.nn.Conv3d:  # its kernel covers a whole patch, and cuDNN is slow at that
        embed.forward = lambda patches: linear(patches, embed.proj.weight.flatten(1), embed.proj.bias)
    try:
        with configured(tower.config, "_attn_implementation", NAME):
            output = tower(patches, grid_thw=grids, **derived)
    finally:
        vars(embed).pop("forward", None)
        _attention.reset(token)
    features = torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())])
    return features.split([len(medium.places) for medium in media], dim=1)


def _derived_from(grids: torch.Tensor, tower: Any, transfers: Transfers) -> dict[str, torch.Tensor]:
    merge = tower.spatial_merge_size
    on_gpu = {"position_ids": vision_utils.get_vision_position_ids(grids, merge)}
    on_host = {}
    if hasattr(tower, "window_size"):  # Qwen2.5-VL
        on_gpu["window_index"], on_host["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grids, merge, tower.window_size, tower.patch_size
        )
    if hasattr(tower, "num_grid_per_side"):  # Qwen3-VL
        on_gpu["interp_indices"], on_gpu["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grids,
                num_grid_per_side=tower.num_grid_per_side,
                mode=tower.interpolation_mode,
                align_corners=tower.interpolation_align_corners,
                spatial_merge_size=merge,
            )
        )
    return on_host | {name: transfers.upload(value.numpy()) for name, value in on_gpu.items()}

"""Let transformers build a model's own attention masks on the host's torch 2.5, where it refuses to.

It wants torch 2.6 only to run a mask's function under vmap. Broadcasting the indices gives the same mask.
Without this, no model whose images see both ways can answer on the stock host.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from transformers import masking_utils


def _broadcast(is_seen: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def mask(*axes: torch.Tensor) -> torch.Tensor:
        return is_seen(*masking_utils._non_vmap_expansion_sdpa(*axes)).expand(*map(len, axes))

    return mask


WITHOUT_VMAP: dict[str, Any] = {
    "_is_torch_greater_or_equal_than_2_6": True,
    "TransformGetItemToIndex": nullcontext,
    "_vmap_expansion_sdpa": _broadcast,
}


def allow_own_masks() -> None:
    if torch.__version__ < "2.6":
        vars(masking_utils).update(WITHOUT_VMAP)

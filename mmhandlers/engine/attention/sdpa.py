"""transformers' usual attention, with its memory bounded on old cards and its time bounded on a CPU."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mmhandlers.engine.pauses import offer_pause

REPEATING = "mmhandlers_repeating_sdpa"
PAUSING = "mmhandlers_pausing_sdpa"
SCORES_BETWEEN_PAUSES = 2**23  # queries times keys


class _Ungrouped:
    def __init__(self, module: Any) -> None:
        self.is_causal = getattr(module, "is_causal", True)


def _repeating(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **named: Any
) -> tuple[torch.Tensor, None]:
    """Only flash attention takes shared key heads. Without it, torch would hold every score at once."""
    key, value = (repeat_kv(each, query.shape[1] // each.shape[1]) for each in (key, value))
    return sdpa_attention_forward(_Ungrouped(module), query, key, value, *rest, **named)


def _pausing(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **named: Any,
) -> tuple[torch.Tensor, None]:
    """On a CPU, one block's attention over a page takes many seconds."""
    step = max(256, SCORES_BETWEEN_PAUSES // key.shape[2])
    if attention_mask is not None or named.get("is_causal") is not False or query.shape[2] <= step:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **named)
    key, value, outputs = key.contiguous(), value.contiguous(), []
    for block in query.split(step, 2):
        offer_pause()
        outputs.append(sdpa_attention_forward(module, block, key, value, None, **named)[0])
    return torch.cat(outputs, 1), None


def replace_sdpa(config: Any, name: str) -> None:
    """Use `name` wherever this part of a network would use "sdpa"."""
    if config is not None and config._attn_implementation == "sdpa":
        config._attn_implementation = {"": name}  # a plain name would reach its sub-configs too


for _name, _function in ((REPEATING, _repeating), (PAUSING, _pausing)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, sdpa_mask)

"""Attention over many sequences laid end to end: in one built-in call, or one by one as its plain twin.

The operators are private and have no CPU kernel, but they are all that torch 2.5 has.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from mmhandlers.checkpoint.placement import has_flash_attention
from mmhandlers.network.decoder import NO_WINDOW

LARGEST_SCORES = 2**24  # queries times keys in one call of the twin, which may have to hold them
NO_MASK, CAUSAL_FROM_LAST_KEY = 0, 2


@dataclass(frozen=True)
class Lengths:
    """How many queries and keys each sequence has. The queries are its last tokens."""

    queries: list[int]
    keys: list[int]
    starts: torch.Tensor  # [2, sequences + 1] on the device, for queries and for keys

    @classmethod
    def of(
        cls, queries: list[int], keys: list[int], upload: Callable[[np.ndarray], torch.Tensor]
    ) -> "Lengths":
        starts = [list(accumulate(each, initial=0)) for each in (queries, keys)]
        return cls(queries, keys, upload(np.array(starts, np.int32)))


def builtin_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Lengths,
    causal: bool,
    scale: float,
    window: int = NO_WINDOW,
) -> torch.Tensor:
    """Attend, with [tokens, heads, size] in and out. Keys and values may have fewer heads.

    A query sees no key that is `window` or more places before it.
    """
    # Told of one query a sequence, flash attention takes another route, which assumes a dense batch.
    sizes = (*lengths.starts, max(2, *lengths.queries), max(lengths.keys))
    slides = max(lengths.keys) > window
    if has_flash_attention(query.device, query.dtype):
        reach = {"window_size_left": window - 1, "window_size_right": 0 if causal else sizes[3]}
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *sizes, 0.0, causal, False, scale=scale, **(reach if slides else {})
        )[0]
    if slides:
        return serial_attention(query, key, value, lengths, causal, scale, window)
    key, value = (_for_each_head(each, query.shape[1]) for each in (key, value))
    mask = CAUSAL_FROM_LAST_KEY if causal else NO_MASK
    return torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, *sizes, 0.0, mask, scale=scale
    )[0][0]


def serial_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Lengths,
    causal: bool,
    scale: float,
    window: int = NO_WINDOW,
) -> torch.Tensor:
    key, value = (_for_each_head(each, query.shape[1]) for each in (key, value))
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    outputs = []
    for queries, keys, values in zip(
        query.split(lengths.queries, 2), key.split(lengths.keys, 2), value.split(lengths.keys, 2), strict=True
    ):
        width = keys.shape[2]
        before = width - queries.shape[2]
        for block in queries.split(max(1, LARGEST_SCORES // width), 2):
            mask = block.new_full((block.shape[2], width), -torch.inf).triu_(before + 1) if causal else None
            if width > window:
                too_old = block.new_full((block.shape[2], width), -torch.inf).tril_(before - window)
                mask = too_old if mask is None else mask + too_old
            outputs.append(
                scaled_dot_product_attention(block, keys, values, mask, scale=scale)[0].transpose(0, 1)
            )
            before += block.shape[2]
    return torch.cat(outputs)


def _for_each_head(states: torch.Tensor, heads: int) -> torch.Tensor:
    group = heads // states.shape[1]
    return states if group == 1 else states[:, :, None].expand(-1, -1, group, -1).contiguous().flatten(1, 2)

"""Plans over contiguous states, which are read in place: a CPU's decoding is bound by memory."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad, scaled_dot_product_attention


class ContiguousPrefill:
    """The new tokens of several prompts, laid end to end. Each sees only its own prompt."""

    def __init__(self, states: Sequence[torch.Tensor], known: Sequence[int]) -> None:
        """A state is [layers, 2, heads, length, size], and its first `known` tokens are filled in."""
        self.states = states
        self.known = known
        self.counts = [state.shape[3] - start for state, start in zip(states, known, strict=True)]
        self.masks = [_mask_after(start, state) for state, start in zip(states, known, strict=True)]

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """[1, heads, tokens, size] in; [1, tokens, heads, size] out."""
        groups = query.shape[1] // key.shape[1]
        rows = zip(query.split(self.counts, 2), torch.cat([key, value]).split(self.counts, 2), strict=True)
        outputs = []
        for (queries, new), state, known, mask in zip(rows, self.states, self.known, self.masks, strict=True):
            state[layer, :, :, known:] = new
            # Each key head is a batch of its own, with the query heads that share it.
            shared = state[layer, :, :, None].expand(-1, -1, groups, -1, -1)
            keys, values = shared if shared.is_cpu else shared.contiguous()  # a CPU needs no copy
            if mask is None:  # is_causal aligns to the first key, so stand-in queries fill the known part
                queries = pad(queries, (0, 0, known, 0))
            output = scaled_dot_product_attention(
                queries[0].unflatten(0, (-1, groups)), keys, values, mask, is_causal=mask is None, scale=scale
            )
            outputs.append(output[:, :, -new.shape[2] :].permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)[None]


def _mask_after(known: int, state: torch.Tensor) -> torch.Tensor | None:
    """None where a causal pass over the whole prompt is about as cheap."""
    length = state.shape[3]
    if known < length - known:
        return None
    return state.new_full((length - known, length), -torch.inf).triu(known + 1)


class ContiguousDecode:
    """One new token for each row."""

    def __init__(self, states: torch.Tensor, lengths: torch.Tensor) -> None:
        """`states` is [layers, 2, rows, heads, width, size]; `lengths` counts each row's tokens so far."""
        self.states = states
        self.lengths = lengths
        self.rows = torch.arange(len(lengths), device=lengths.device)
        hidden = torch.arange(states.shape[4], device=lengths.device) > lengths[:, None]
        self.mask = states.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None, None]

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """[rows, heads, 1, size] in; [rows, 1, heads, size] out."""
        keys, values = self.states[layer]
        keys[self.rows, :, self.lengths] = key[:, :, 0]
        values[self.rows, :, self.lengths] = value[:, :, 0]
        rows, heads, _, size = query.shape
        # The heads that share a key head go in as its queries, so keys and values are never copied.
        grouped = query.reshape(rows, keys.shape[1], -1, size)
        return scaled_dot_product_attention(grouped, keys, values, self.mask, scale=scale).reshape(
            rows, 1, heads, size
        )

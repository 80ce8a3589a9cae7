"""Plans over contiguous states, which are read in place: a CPU's decoding is bound by memory."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from mmhandlers.engine.attention.plan import Plan
from mmhandlers.engine.sequence import Chunk


class ContiguousPrefill(Plan):
    """The new tokens of several prompts, laid end to end. Each sees only its own prompt."""

    def __init__(self, states: Sequence[torch.Tensor], chunks: Sequence[Chunk], windows: list[int]) -> None:
        """A state is [layers, 2, heads, length, size], and is filled in up to the start of its chunk."""
        self.states = states
        self.known = [chunk.start for chunk in chunks]
        self.counts = [chunk.size for chunk in chunks]
        masks = {window: [_mask(each, window, states[0]) for each in chunks] for window in set(windows)}
        self.masks = [masks[window] for window in windows]

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """[1, heads, tokens, size] in; [1, tokens, heads, size] out."""
        groups = query.shape[1] // key.shape[1]
        rows = zip(query.split(self.counts, 2), torch.cat([key, value]).split(self.counts, 2), strict=True)
        outputs, masks = [], self.masks[layer]
        for (queries, new), state, known, mask in zip(rows, self.states, self.known, masks, strict=True):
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


def _mask(chunk: Chunk, window: int, like: torch.Tensor) -> torch.Tensor | None:
    """What each new token sees. None where a causal pass over the whole prompt is right, and as cheap."""
    if chunk.start < chunk.size and chunk.stop <= window and not chunk.two_way_runs:
        return None
    return _full_mask(chunk, window, like)


def _full_mask(chunk: Chunk, window: int, like: torch.Tensor) -> torch.Tensor:
    hidden = like.new_full((chunk.size, chunk.stop), -torch.inf)
    mask = hidden.triu(chunk.start + 1)
    for start, stop in chunk.two_way_runs:
        mask[start - chunk.start : stop - chunk.start, :stop] = 0
    return mask if chunk.stop <= window else mask.add_(hidden.tril_(chunk.start - window))


class ContiguousDrafts(Plan):
    """A few new tokens for each row, laid end to end. Rows attend one by one, so none pays for another's."""

    def __init__(self, states: Sequence[torch.Tensor], chunks: Sequence[Chunk], windows: list[int]) -> None:
        """A state is [layers, 2, heads, length, size], and is filled in up to the start of its chunk."""
        self.states = states
        self.chunks = chunks
        self.counts = [chunk.size for chunk in chunks]
        self.windows = windows
        self._masks: dict[int, list[torch.Tensor]] = {}

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """[1, heads, tokens, size] in; [1, tokens, heads, size] out."""
        window, (_, heads, _, size), key_heads = self.windows[layer], query.shape, key.shape[1]
        if window not in self._masks:
            self._masks[window] = [
                _full_mask(chunk, window, query).repeat(heads // key_heads, 1) for chunk in self.chunks
            ]
        rows = zip(query.split(self.counts, 2), torch.cat([key, value]).split(self.counts, 2), strict=True)
        outputs = []
        for (queries, new), state, mask in zip(rows, self.states, self._masks[window], strict=True):
            own = state[layer]
            own[:, :, -new.shape[2] :] = new
            grouped = queries.reshape(1, key_heads, -1, size)  # as in a decode step, keys are read once
            output = scaled_dot_product_attention(grouped, own[:1], own[1:], mask, scale=scale)
            outputs.append(output.reshape(queries.shape).transpose(1, 2))
        return torch.cat(outputs, 1)


class ContiguousDecode(Plan):
    """One new token for each row."""

    def __init__(self, states: torch.Tensor, lengths: torch.Tensor, windows: list[int]) -> None:
        """`states` is [layers, 2, rows, heads, width, size]; `lengths` counts each row's tokens so far."""
        self.states = states
        self.lengths = lengths
        self.windows = windows
        self.rows = torch.arange(len(lengths), device=lengths.device)
        ages = lengths[:, None, None, None] - torch.arange(states.shape[4], device=lengths.device)
        self.masks = {
            window: states.new_zeros(ages.shape).masked_fill_((ages < 0) | (ages >= window), -torch.inf)
            for window in set(windows)
        }

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """[rows, heads, 1, size] in; [rows, 1, heads, size] out."""
        keys, values = self.states[layer]
        keys[self.rows, :, self.lengths] = key[:, :, 0]
        values[self.rows, :, self.lengths] = value[:, :, 0]
        rows, heads, _, size = query.shape
        # The heads that share a key head go in as its queries, so keys and values are never copied.
        grouped, mask = query.reshape(rows, keys.shape[1], -1, size), self.masks[self.windows[layer]]
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(
            rows, 1, heads, size
        )

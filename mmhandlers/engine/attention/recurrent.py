"""The states of linear attention, and how one pass advances them."""

from collections.abc import Callable
from itertools import accumulate
from math import prod

import numpy as np
import torch

from mmhandlers.engine.kernels.table import Kernel
from mmhandlers.engine.recurrent_cache import BLANK_SLOT, PADDING_SLOT, RESERVED_SLOTS, RecurrentCache
from mmhandlers.engine.sequence import Chunk
from mmhandlers.network.decoder import Decoder


def state_bytes(decoder: Decoder) -> int:
    """What one slot takes, at most."""
    return sum(
        4 * (each.taps.numel() + prod(each.state_shape)) for each in decoder.linear_attentions.values()
    )


class RecurrentStates:
    """For each layer and slot: the last inputs of its convolution, and its memory."""

    def __init__(self, decoder: Decoder, slots: int) -> None:
        layers, like = list(decoder.linear_attentions.values()), decoder.embed.weight
        reach, channels = layers[0].taps.shape
        self.count = slots
        shape = (len(layers), slots + RESERVED_SLOTS)
        self.tails = like.new_empty(*shape, reach - 1, channels)
        self.memories = like.new_empty(*shape, *layers[0].state_shape, dtype=torch.float32)
        self.tensors = (self.tails, self.memories)
        for each in self.tensors:  # a CPU's other slots take no memory until they are used
            each[:, : BLANK_SLOT + 1 if each.is_cpu else None].zero_()

    def copy(self, source: int, target: int) -> None:
        for each in self.tensors if source != target else ():
            each[:, target].copy_(each[:, source])


class RecurrentDecode:
    """One token for each row. No shape depends on a value, so it can be recorded in a CUDA graph."""

    runs: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None)

    def __init__(self, states: RecurrentStates, slots: torch.Tensor, delta_rule: Kernel) -> None:
        self.states = states
        self.slots = slots
        self.delta_rule = delta_rule

    def convolve(self, layer: int, inputs: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
        """Convolve each channel of [tokens, channels] over time, after its sequence's earlier inputs."""
        tails = self.states.tails[layer]
        window = torch.cat([tails.index_select(0, self.slots), inputs[:, None]], 1)
        tails.index_copy_(0, self.slots, window[:, 1:])
        return (window * taps).sum(1)

    def recur(
        self, layer: int, heads: torch.Tensor, decay: torch.Tensor, strength: torch.Tensor
    ) -> torch.Tensor:
        return self.delta_rule(heads, decay, strength, self.states.memories[layer], self.slots, *self.runs)


class RecurrentPrefill(RecurrentDecode):
    """Chunks laid end to end, with the snapshots that fall inside them."""

    def __init__(
        self,
        states: RecurrentStates,
        cache: RecurrentCache,
        chunks: list[Chunk],
        delta_rule: Kernel,
        upload: Callable[[np.ndarray], torch.Tensor],
    ) -> None:
        super().__init__(
            states, upload(np.array([cache.slots[each.sequence] for each in chunks])), delta_rule
        )
        tail = states.tails.shape[2]
        bounds = list(accumulate((chunk.size for chunk in chunks), initial=0))
        saves, windows, ends = np.full(bounds[-1], PADDING_SLOT), [], {}
        for row, (chunk, first) in enumerate(zip(chunks, bounds, strict=False)):
            # Rows of the table that `convolve` makes: every chunk's tail, then the new inputs.
            rows = np.r_[row * tail + np.arange(tail), len(chunks) * tail + first + np.arange(chunk.size)]
            windows.append(np.lib.stride_tricks.sliding_window_view(rows, tail + 1))
            ends[cache.slots[chunk.sequence]] = rows[-tail:]
            for place, slot in cache.snapshots_in(chunk).items():
                saves[first + place - chunk.start - 1], ends[slot] = slot, rows[place - chunk.start :][:tail]
        self.runs = (upload(np.array(bounds)), upload(saves))
        self._windows = upload(np.concatenate(windows).T.copy())
        self._written, self._ends = upload(np.array(list(ends))), upload(np.stack(list(ends.values())))

    def convolve(self, layer: int, inputs: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
        tails = self.states.tails[layer]
        table = torch.cat([tails.index_select(0, self.slots).flatten(0, 1), inputs])
        tails.index_copy_(0, self._written, table[self._ends])
        output = inputs * taps[-1]
        for rows, tap in zip(self._windows, taps[:-1], strict=False):
            output.addcmul_(table.index_select(0, rows), tap)
        return output

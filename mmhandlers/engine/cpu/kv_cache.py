"""The attention states of the rows that are decoding, and the step that advances them."""

import torch

from mmhandlers.engine.cpu import attention
from mmhandlers.models.decoder import Decoder

BLOCK = 256  # tokens; lengths are rounded up to it, so that shapes change seldom
GROWTH = 1.25


def whole_blocks(tokens: float) -> int:
    return -(-int(tokens) // BLOCK) * BLOCK


class Slots:
    """One tensor of [layers, 2, rows, heads, capacity, size]. Rows in use come first, with no gaps."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.states = self.blank(0, 0)
        self.token_bytes = self.blank(1, 1).nbytes

    def blank(self, rows: int, tokens: int) -> torch.Tensor:
        """Not yet written, nor zeroed."""
        layers, heads, size = self.decoder.state_shape
        return self.decoder.embed.weight.new_empty(layers, 2, rows, heads, tokens, size)

    def bytes_for(self, rows: int, tokens: int) -> int:
        return self.rows_for(rows) * whole_blocks(tokens * GROWTH) * self.token_bytes

    def rows_for(self, rows: int) -> int:
        return rows

    def reserve(self, rows: int, tokens: int, in_use: int) -> None:
        """Make room, keeping the first `in_use` rows, none of which is longer than `tokens`."""
        old = self.states
        if self.rows_for(rows) <= old.shape[2] and tokens <= old.shape[4]:
            return
        kept = old[:, :, :in_use, :, :tokens] if in_use else None
        del old
        self.release()
        self.states = self.blank(self.rows_for(rows), whole_blocks(tokens * GROWTH))
        if kept is not None:
            self.states[:, :, :in_use, :, : kept.shape[4]] = kept
            self.states[:, :, :in_use, :, kept.shape[4] :] = 0

    def take(self, slot: int) -> torch.Tensor:
        # Masking is not enough: a NaN that an earlier row left would spread.
        return self.states[:, :, slot].zero_()

    def move(self, source: int, target: int) -> None:
        self.states[:, :, target] = self.states[:, :, source]

    def rest(self) -> None:
        """No row is left."""
        self.release()

    def release(self) -> None:
        self.states = self.blank(0, 0)

    def step(self, rows: list[tuple[int, int, int]]) -> torch.Tensor:
        """Logits for each row's (last token, its position, tokens before it)."""
        width = max(length for *_, length in rows) + 1
        return self._forward(torch.tensor(rows, device=self.states.device), width)

    def _forward(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        decoder = self.decoder
        tokens, positions, lengths = rows.T
        plan = attention.Decode(self.states[:, :, : len(rows), :, :width], lengths)
        positions = positions[:, None].expand(3, -1, -1) if decoder.has_3d_positions else positions[:, None]
        hidden = decoder.run(decoder.embed(tokens)[None, :, None], positions, attention.NAME, plan=plan)
        return decoder.logits(hidden[:, 0])

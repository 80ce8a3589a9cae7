"""The model runner of a CPU, and of any other device that is not CUDA's."""

from itertools import accumulate
from typing import Any

import torch

from mmhandlers.engine.attention.recurrent import RecurrentDecode, RecurrentStates, state_bytes
from mmhandlers.engine.cpu.attention import ContiguousDecode, ContiguousDrafts, ContiguousPrefill
from mmhandlers.engine.cpu.kv_cache import ContiguousKVCache
from mmhandlers.engine.decoder_runner import DecoderRunner
from mmhandlers.engine.recurrent_cache import RecurrentCache
from mmhandlers.engine.sequence import Chunk
from mmhandlers.network.model import Model


class ContiguousRunner(DecoderRunner):
    cache: ContiguousKVCache

    def __init__(
        self, model: Model, encoder_bytes: int, batch_bytes: int, prefix_bytes: int, sequences: int
    ) -> None:
        super().__init__(model, encoder_bytes)
        if self.decoder.linear_attentions:  # their states take up to half of each budget
            batch_bytes, prefix_bytes, slot_bytes = (
                batch_bytes // 2,
                prefix_bytes // 2,
                state_bytes(self.decoder),
            )
            snapshots = prefix_bytes // slot_bytes
            slots = min(sequences, max(1, batch_bytes // slot_bytes)) + snapshots
            self.states = RecurrentStates(self.decoder, slots)
        self.cache = ContiguousKVCache(self.decoder, batch_bytes, prefix_bytes)
        if self.decoder.linear_attentions:
            self.recurrent = RecurrentCache(self.cache, slots, snapshots, self.states.copy)

    def prefill(self, chunks: list[Chunk], inputs: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        states = [self.cache.own_states(chunk.sequence)[..., : chunk.stop, :] for chunk in chunks]
        plan = ContiguousPrefill(states, chunks, self.decoder.windows)
        plan.recurrence = self._recurrence_of(chunks)
        return self.decoder.run(inputs, positions, plan)

    def decode(self, chunks: list[Chunk]) -> torch.Tensor:
        sequences = [chunk.sequence for chunk in chunks]
        states = self.cache.batch(sequences, max(chunk.stop for chunk in chunks))
        if any(chunk.draft for chunk in chunks):
            return self._decode_drafts(chunks, states)
        answers: list[Any] = self.cache.rows
        rows = [(each.keys[-1], each.computed + each.position_shift, each.computed) for each in answers]
        tokens, positions, lengths = torch.tensor(rows, device=self.device).T
        positions = (
            positions[:, None].expand(3, -1, -1) if self.decoder.has_3d_positions else positions[:, None]
        )
        inputs = self.decoder.embed(tokens)[None, :, None]
        plan = ContiguousDecode(states, lengths, self.decoder.windows)
        if self.recurrent:
            slots = torch.tensor([self.recurrent.slots[each] for each in answers], device=self.device)
            plan.recurrence = RecurrentDecode(self.states, slots, self.kernels.delta_rule)
        hidden = self.decoder.run(inputs, positions, plan)[:, 0]
        return hidden if answers == sequences else hidden[[answers.index(each) for each in sequences]]

    def _decode_drafts(self, chunks: list[Chunk], states: torch.Tensor) -> torch.Tensor:
        rows: list[tuple[int, int]] = []
        for chunk in chunks:
            answer: Any = chunk.sequence
            rows += enumerate((answer.keys[-1], *chunk.draft), chunk.start + answer.position_shift)
        positions, tokens = torch.tensor(rows, device=self.device).T
        positions = positions.expand(3, 1, -1) if self.decoder.has_3d_positions else positions[None]
        own = [states[:, :, self.cache.rows.index(chunk.sequence), :, : chunk.stop] for chunk in chunks]
        plan = ContiguousDrafts(own, chunks, self.decoder.windows)
        hidden = self.decoder.run(self.decoder.embed(tokens)[None, None], positions, plan)[0]
        firsts = list(accumulate((chunk.size for chunk in chunks[:-1]), initial=0))
        return hidden[firsts + [row for row in range(len(rows)) if row not in firsts]]

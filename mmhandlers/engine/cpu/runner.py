"""The model runner of a CPU, and of any other device that is not CUDA's."""

from typing import Any

import torch

from mmhandlers.engine.cpu.attention import ContiguousDecode, ContiguousPrefill
from mmhandlers.engine.cpu.kv_cache import ContiguousKVCache
from mmhandlers.engine.model_runner import ModelRunner
from mmhandlers.engine.sequence import Chunk
from mmhandlers.network.model import Model


class ContiguousRunner(ModelRunner):
    cache: ContiguousKVCache

    def __init__(self, model: Model, encoder_bytes: int, batch_bytes: int, prefix_bytes: int) -> None:
        super().__init__(model, encoder_bytes)
        self.cache = ContiguousKVCache(self.decoder, batch_bytes, prefix_bytes)

    def prefill(self, chunks: list[Chunk], inputs: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        states = [self.cache.own_states(chunk.sequence)[..., : chunk.stop, :] for chunk in chunks]
        return self.decoder.run(
            inputs, positions, ContiguousPrefill(states, [chunk.start for chunk in chunks])
        )

    def decode(self, chunks: list[Chunk]) -> torch.Tensor:
        sequences = [chunk.sequence for chunk in chunks]
        states = self.cache.batch(sequences)
        answers: list[Any] = self.cache.rows
        rows = [(each.keys[-1], each.computed + each.position_shift, each.computed) for each in answers]
        tokens, positions, lengths = torch.tensor(rows, device=self.device).T
        positions = (
            positions[:, None].expand(3, -1, -1) if self.decoder.has_3d_positions else positions[:, None]
        )
        inputs = self.decoder.embed(tokens)[None, :, None]
        hidden = self.decoder.run(inputs, positions, ContiguousDecode(states, lengths))[:, 0]
        return hidden if answers == sequences else hidden[[answers.index(each) for each in sequences]]

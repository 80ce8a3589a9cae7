"""What the runners of an encoder and decoder share, and the plain one: transformers' own forward pass."""

from abc import abstractmethod
from collections.abc import Sequence as Tensors
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache

from mmhandlers.engine.model_runner import ModelRunner
from mmhandlers.engine.sequence import Chunk, Sequence
from mmhandlers.engine.speech.alignment import attention_to_frames
from mmhandlers.engine.steps import Forward
from mmhandlers.network.encoder_decoder import EncoderDecoder
from mmhandlers.processing.positions import Medium


class SpeechRunner(ModelRunner):
    """It is its own KV cache. Every window takes the same room, so the count of seats is the only limit."""

    model: EncoderDecoder
    keeps_prefixes = updates_in_place = False
    grain = 1

    def __init__(self, model: EncoderDecoder, encoder_bytes: int) -> None:
        super().__init__(model, encoder_bytes)
        ranks = np.arange(model.network.config.vocab_size)
        self.ranks = self.transfers.upload(ranks.astype(np.int32))
        self.suppressed = self.transfers.upload(np.isin(ranks, model.marks.suppressed))
        self.never_first = self.transfers.upload(np.isin(ranks, model.marks.never_first))

    @property
    def cache(self) -> Any:  # type: ignore[override]
        return self

    def tower(self, media: list[Medium]) -> Tensors[torch.Tensor]:
        return self.model.hear(torch.cat([medium.inputs["input_features"] for medium in media])).split(1)

    def alignment(self, sequence: Sequence, first: int, stop: int, frames: int) -> np.ndarray:
        """Score how much the steps at these places attended to each of the first frames."""
        queries, keys = self._alignment_states(sequence)
        return attention_to_frames(queries[:, first:stop], keys[:, :frames]).cpu().numpy()

    @abstractmethod
    def _alignment_states(self, sequence: Sequence) -> tuple[torch.Tensor, torch.Tensor]:
        """Give the alignment heads' queries and keys."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    def can_hold(self, tokens: int) -> bool:
        return True

    def admit(self, sequence: Sequence, most: int | None = None) -> int:
        return 0

    def extend(self, sequences: list[Sequence]) -> bool:
        return True

    def publish(self, sequence: Sequence) -> None:
        """Nothing: every token's state depends on its window."""

    def trim(self) -> None:
        """Nothing: no state outlives its sequence."""


class SerialRunner(SpeechRunner):
    """One sequence after another, each with a cache of transformers' own."""

    updates_in_place = True

    def __init__(self, model: EncoderDecoder, encoder_bytes: int) -> None:
        super().__init__(model, encoder_bytes)
        self._states: dict[Sequence, tuple[torch.Tensor, Any, list[torch.Tensor]]] = {}

    def forward(self, step: Forward) -> torch.Tensor:
        return torch.cat([self._run(chunk) for chunk in step.chunks])

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def _run(self, chunk: Chunk) -> torch.Tensor:
        model, sequence, seen = self.model, chunk.sequence, list[torch.Tensor]()
        if not chunk.start:
            self._states[sequence] = (
                chunk.media[0].features,
                EncoderDecoderCache(DynamicCache(), DynamicCache()),
                [],
            )
        features, past, queries = self._states[sequence]
        tokens = self.transfers.upload(np.array([sequence.keys[chunk.start : chunk.stop]]))
        with ExitStack() as hooks:
            for layer in model.text.layers:
                projection = layer.encoder_attn.q_proj
                hooks.enter_context(projection.register_forward_hook(lambda *call: seen.append(call[2][0])))
            output = model.text(tokens, None, features, past, use_cache=True)  # its cache has had two names
        heads = model.aligning([each.unflatten(1, (model.heads, -1)) for each in seen], dim=1)
        queries.append(heads.transpose(0, 1))
        return output.last_hidden_state[:, -1]

    def _alignment_states(self, sequence: Sequence) -> tuple[torch.Tensor, torch.Tensor]:
        _, past, queries = self._states[sequence]
        keys = [layer.keys[0] for layer in past.cross_attention_cache.layers]
        return torch.cat(queries, dim=1), self.model.aligning(keys, dim=0)

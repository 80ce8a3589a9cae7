"""Turn a scheduled step into tensors, and run the network on them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
import torch

from mmhandlers.engine.answers import Answer
from mmhandlers.engine.attention.recurrent import RecurrentPrefill, RecurrentStates
from mmhandlers.engine.drafts import Drafting
from mmhandlers.engine.encoder_cache import EncoderCache
from mmhandlers.engine.kernels.table import Kernels
from mmhandlers.engine.kv_cache import KVCache
from mmhandlers.engine.recurrent_cache import RecurrentCache
from mmhandlers.engine.sampler import Sampler, SerialSampler, likeliest
from mmhandlers.engine.sequence import Chunk
from mmhandlers.engine.steps import Decode, Forward
from mmhandlers.engine.transfers import Download, Transfers
from mmhandlers.network.model import Model
from mmhandlers.processing.positions import Medium


@dataclass(frozen=True)
class Readout:
    """Values on their way to the host: a result for each last chunk, and for the others whether finite."""

    groups: list[list[Chunk]]
    download: Download
    has_drafts: bool = False  # then a chunk with a draft gets a list: the choice after each of its tokens

    def wait(self) -> list[tuple[Chunk, Any]]:
        if self.has_drafts:
            (chunks,), (firsts, rest) = self.groups, (iter(each.tolist()) for each in self.download())
            return [
                (chunk, [first, *islice(rest, len(chunk.draft))] if chunk.draft else first)
                for chunk, first in zip(chunks, firsts, strict=True)
            ]
        groups = zip(self.groups, self.download(), strict=True)
        return [pair for chunks, values in groups for pair in zip(chunks, values, strict=True)]


class ModelRunner(ABC):
    """A subclass says where states are kept."""

    cache: KVCache
    # With linear attention, this wraps `cache` for the scheduler, and hands out the slots of `states`.
    recurrent: RecurrentCache | None = None
    states: RecurrentStates
    overlaps = False  # whether a step can be launched before the last one's tokens are read
    drafting: Drafting | None = None

    def __init__(self, model: Model, encoder_bytes: int) -> None:
        assert model.decoder
        self.model = model
        self.decoder = model.decoder
        self.device = self.decoder.embed.weight.device
        self.encoder_cache = EncoderCache(encoder_bytes)
        self.transfers = Transfers(self.device)
        self.kernels = Kernels()
        self.sampler: Sampler = SerialSampler()

    def forward(self, step: Forward) -> torch.Tensor:
        """The final hidden state of each chunk's last known token, and after those, of each guess."""
        if isinstance(step, Decode):
            return self.decode(step.chunks)
        inputs, positions = self._inputs(step.chunks)
        ends = np.cumsum([chunk.size for chunk in step.chunks]) - 1
        return self.prefill(step.chunks, inputs[:, None], positions)[0].index_select(
            0, self.transfers.upload(ends)
        )

    def read_out(self, chunks: list[Chunk], hidden: torch.Tensor) -> Readout:
        if any(chunk.draft for chunk in chunks):
            return self._read_out_drafts(chunks, hidden)
        rows: dict[type[Answer] | None, list[int]] = defaultdict(list)
        for row, chunk in enumerate(chunks):
            rows[type(cast(Answer, chunk.sequence)) if chunk.is_last else None].append(row)
        values = []
        for kind, own in rows.items():
            states = (
                hidden if len(rows) == 1 else hidden.index_select(0, self.transfers.upload(np.array(own)))
            )
            answers: list[Any] = [chunks[row].sequence for row in own]
            values.append(kind.read_out(self, answers, states) if kind else states.isfinite().all(dim=1))
        return Readout(
            [[chunks[row] for row in own] for own in rows.values()], self.transfers.download(values)
        )

    def tower(self, media: list[Medium]) -> Sequence[torch.Tensor]:
        """Encode media, each into [1 + depth, tokens, width]."""
        if self.model.family.encodes_alone:
            return [self.decoder.features(each.inputs, [len(each.places)])[0] for each in media]
        inputs = {name: torch.cat([medium.inputs[name] for medium in media]) for name in media[0].inputs}
        return self.decoder.features(inputs, [len(medium.places) for medium in media])

    @abstractmethod
    def prefill(self, chunks: list[Chunk], inputs: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """[1, tokens, width], for the chunks laid end to end."""

    @abstractmethod
    def decode(self, chunks: list[Chunk]) -> torch.Tensor:
        """[rows, width]: a row for each chunk, then one for each guess."""

    def catch_up(self) -> None:
        """Wait until the device has done what it was given."""
        return None

    def free_memory(self) -> None:
        self.encoder_cache.clear()
        self.cache.trim()

    def _read_out_drafts(self, chunks: list[Chunk], hidden: torch.Tensor) -> Readout:
        answers: list[Any] = [chunk.sequence for chunk in chunks]
        logits = self.decoder.logits(hidden)
        values = [self.sampler.sample(answers, logits[: len(chunks)]), likeliest(logits[len(chunks) :])]
        return Readout([chunks], self.transfers.download(values), has_drafts=True)

    def _recurrence_of(self, chunks: list[Chunk]) -> RecurrentPrefill | None:
        if self.recurrent is None:
            return None
        return RecurrentPrefill(
            self.states, self.recurrent, chunks, self.kernels.delta_rule, self.transfers.upload
        )

    def _inputs(self, chunks: list[Chunk]) -> tuple[torch.Tensor, torch.Tensor]:
        """Embeddings of [1 + depth, tokens, width], and positions as the network takes them."""
        uploaded = self.transfers.upload(
            np.concatenate([_tokens_over_positions(chunk) for chunk in chunks], axis=1)
        )
        positions = uploaded[1:, None] if self.decoder.has_3d_positions else uploaded[1:]
        inputs = self.decoder.embed(uploaded[0])[None]
        places, features, offset = [], [], 0
        for chunk in chunks:
            for span in chunk.media:
                own = span.medium.places.numpy()
                first, last = np.searchsorted(own, [chunk.start, chunk.stop]).tolist()
                places.append(own[first:last] - chunk.start + offset)
                features.append(span.features[:, first:last])
            offset += chunk.size
        if not features:
            return inputs, positions
        inputs = torch.nn.functional.pad(inputs, (0, 0, 0, 0, 0, len(features[0]) - 1))
        return inputs.index_copy_(
            1, self.transfers.upload(np.concatenate(places)), torch.cat(features, 1)
        ), positions


def _tokens_over_positions(chunk: Chunk) -> np.ndarray:
    """[1 + axes, tokens]. An answer that was put back is prefilled along with its prompt."""
    answer = cast(Answer, chunk.sequence)
    positions = answer.prompt.positions
    assert positions
    own = slice(chunk.start, chunk.stop)
    prompt = np.vstack([positions.ids.numpy()[own], positions.coordinates.numpy()[..., own]])
    places = np.arange(max(chunk.start, answer.prompt_length), chunk.stop)
    written = np.tile(places + answer.position_shift, (len(prompt), 1))
    written[0] = np.array([answer.keys[place] for place in places])
    return np.hstack([prompt, written])

"""Decode all running windows in one pass, each in a row of states that are allocated once.

A window's keys and values are far larger than its text's, and every step reads them all. So the rows in use
are kept side by side and read in place: when one ends, the last takes its row.
"""

from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from mmhandlers.engine.cuda_graph import DecodeGraphs
from mmhandlers.engine.sequence import Chunk, Sequence
from mmhandlers.engine.speech.runner import SpeechRunner
from mmhandlers.engine.steps import Decode, Forward
from mmhandlers.network.encoder_decoder import EncoderDecoder

FIELDS = 3  # of a row in a decode step: its token, its position, and where its states are stored


def row_bytes(model: EncoderDecoder) -> int:
    states = 2 * model.layers * model.heads * (model.frames + model.positions)
    return (states + len(model.alignment_heads) * model.positions) * model.size * model.network.dtype.itemsize


class RowRunner(SpeechRunner):
    def __init__(self, model: EncoderDecoder, encoder_bytes: int, seats: int) -> None:
        super().__init__(model, encoder_bytes)
        self.graphs: DecodeGraphs | None = None
        self.rows: list[Sequence] = []
        self.spare = model.positions  # the place that a row writes to when it sits a step out
        allocate = partial(torch.empty, dtype=model.network.dtype, device=self.device)
        self.sound = allocate(model.layers, 2, seats, model.heads, model.frames, model.size)
        self.text = allocate(model.layers, 2, seats, model.heads, self.spare + 1, model.size)
        self.queries = allocate(seats, len(model.alignment_heads), self.spare + 1, model.size)
        self._places = torch.arange(self.spare, device=self.device)

    def forward(self, step: Forward) -> torch.Tensor:
        if isinstance(step, Decode):
            return self._decode(step.chunks)
        # New sequences take rows side by side, so those of one length share a pass.
        groups = groupby(step.chunks, lambda chunk: chunk.sequence if chunk.start else chunk.size)
        return torch.cat([self._prefill(list(chunks)) for _, chunks in groups])

    def decode_step(self, inputs: torch.Tensor, rows: int, width: int) -> torch.Tensor:
        """What a graph records. All that changes from step to step is in `inputs`."""
        tokens, positions, places = inputs[: FIELDS * rows].view(FIELDS, rows, 1)
        return self._run(slice(rows), tokens, positions, places, width)

    def decode_inputs(self, chunks: list[Chunk], rows: int) -> np.ndarray:
        inputs = np.tile([[0], [0], [self.spare]], rows)
        for chunk in chunks:
            inputs[:, self.rows.index(chunk.sequence)] = chunk.sequence.keys[-1], chunk.start, chunk.start
        return inputs.ravel()

    def release(self, sequence: Sequence) -> None:
        if sequence not in self.rows:
            return
        row, last = self.rows.index(sequence), self.rows.pop()
        if last is not sequence:
            self.rows[row] = last
            for states in (self.sound, self.text):
                for layer in states.flatten(0, 1):  # whole, the two rows would seem to overlap
                    layer[row].copy_(layer[len(self.rows)])
            self.queries[row].copy_(self.queries[len(self.rows)])

    def _decode(self, chunks: list[Chunk]) -> torch.Tensor:
        own = [self.rows.index(chunk.sequence) for chunk in chunks]
        rows, width, order = (
            max(own) + 1,
            max(chunk.stop for chunk in chunks),
            self.transfers.upload(np.array(own)),
        )
        if self.graphs and (shape := self.graphs.shape_for(rows, width)):
            self.transfers.upload_into(self.graphs.inputs, self.decode_inputs(chunks, shape.rows))
            return self.graphs.replay(shape)[order]
        return self.decode_step(self.transfers.upload(self.decode_inputs(chunks, rows)), rows, width)[order]

    def _prefill(self, chunks: list[Chunk]) -> torch.Tensor:
        start, stop = chunks[0].start, chunks[0].stop
        tokens = self.transfers.upload(np.array([chunk.sequence.keys[start:stop] for chunk in chunks]))
        if not start:
            self._seat(chunks)
        first, places = self.rows.index(chunks[0].sequence), self._places[start:stop].expand_as(tokens)
        return self._run(slice(first, first + len(chunks)), tokens, places, places, stop)

    def _seat(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.release(chunk.sequence)  # after a pass that failed
        rows = slice(len(self.rows), len(self.rows) + len(chunks))
        features = torch.cat([chunk.media[0].features for chunk in chunks])
        for layer, states in enumerate(self.sound):
            states[0, rows], states[1, rows] = self.model.project(layer, features)
        self.text[:, :, rows].zero_()  # a mask does not hide a NaN
        self.rows += [chunk.sequence for chunk in chunks]

    def _run(
        self, rows: slice, tokens: torch.Tensor, positions: torch.Tensor, places: torch.Tensor, width: int
    ) -> torch.Tensor:
        """Run tokens of [rows, count], store their states at `places`, and give each row's last output."""
        stored = places[:, None, :, None]
        is_seen = self._places[:width] <= positions[:, None, :, None]
        mask = torch.where(is_seen, 0.0, -torch.inf).to(self.text.dtype)

        def attend(layer: int, query: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
            states = self.text[layer, :, rows]
            for old, each in zip(states, new, strict=True):
                old.scatter_(2, stored.expand_as(each), each)
            keys, values = states[..., :width, :]
            return scaled_dot_product_attention(query, keys, values, mask)

        hidden, queries = self.model.run(tokens, positions, attend, self.sound[:, :, rows])
        self.queries[rows].scatter_(2, stored.expand_as(queries), queries)
        return hidden[:, -1]

    def _alignment_states(self, sequence: Sequence) -> tuple[torch.Tensor, torch.Tensor]:
        row = self.rows.index(sequence)
        return self.queries[row], self.model.aligning(self.sound[:, 0, row], dim=0)

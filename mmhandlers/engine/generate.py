"""Padded batches through transformers' own forward and generate(). Fits every model."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from mmhandlers.engine.sequence import Row, advance
from mmhandlers.models.base import Inputs, Model

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
# The rows choose their own tokens, so generate() must leave the scores as they are.
NEUTRAL: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "use_cache": True,  # granite-docling ships with it off
}


class PlainRunner:
    def __init__(self, model: Model, batch_tokens: int) -> None:
        self.model = model
        self.batch_tokens = batch_tokens
        self.active: list[Row] = []

    def step(self, waiting: deque[Row], most_rows: int) -> None:
        """Take one batch of like rows, and run it to its end."""
        self._admit(waiting, most_rows)
        inputs = collate([row.prompt.inputs for row in self.active], self.model)
        if self.active[0].prompt.sampling is None:
            for row, vector in zip(self.active, self.model.embed(inputs), strict=True):
                row.accept_vector(vector)
        else:
            self._generate(inputs)
        self.reset()

    def reset(self) -> None:
        self.active = []

    def _admit(self, waiting: deque[Row], most_rows: int) -> None:
        first = waiting[0]
        shape = shape_of(first.prompt.inputs)
        alike = [row for row in waiting if shape_of(row.prompt.inputs) == shape]
        longest = 0
        # Nearest in length first, so that little is padding.
        for row in sorted(alike, key=lambda row: abs(row.prompt.length - first.prompt.length))[:most_rows]:
            longest = max(longest, row.prompt.length)
            if self.active and longest * (len(self.active) + 1) > self.batch_tokens:
                break
            waiting.remove(row)
            self.active.append(row)

    def _generate(self, inputs: Inputs) -> None:
        rows = self.active
        self.model.generate(
            inputs,
            **NEUTRAL,
            max_new_tokens=max(row.sampling.max_new_tokens for row in rows),
            pad_token_id=self.model.pad_id,
            logits_processor=LogitsProcessorList([_RowsChoose(rows, self.model.pad_id)]),
            stopping_criteria=StoppingCriteriaList([_RowsStop(rows)]),
        )
        if not all(row.done for row in rows):
            raise RuntimeError("generate() stopped before its rows did")


class _RowsChoose(LogitsProcessor):
    def __init__(self, rows: Sequence[Row], pad_id: int) -> None:
        self.rows = rows
        self.pad_id = pad_id

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        advance(self.rows, scores)
        chosen = torch.tensor([[self.pad_id if row.done else row.tokens[-1]] for row in self.rows])
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen.to(scores.device), 0)


class _RowsStop(StoppingCriteria):
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.tensor([row.done for row in self.rows], device=input_ids.device)


def collate(prompts: Sequence[Inputs], model: Model) -> Inputs:
    """Join processor outputs of one shape into a batch."""
    batch = {}
    for name, first in prompts[0].items():
        values = [prompt[name] for prompt in prompts]
        if name in PER_TOKEN:
            padding = model.pad_id if name == "input_ids" else 0
            batch[name] = torch.nn.utils.rnn.pad_sequence(
                [value[0] for value in values],
                batch_first=True,
                padding_value=padding,
                padding_side=model.pad_side,
            )
        else:
            batch[name] = torch.cat(values) if isinstance(first, torch.Tensor) else first
    return batch


def shape_of(inputs: Inputs) -> Hashable:
    """Equal for prompts that `collate` can join."""

    def shape(name: str, value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            return () if name in PER_TOKEN else value.shape[1:]
        return value if isinstance(value, str) else id(value)

    return frozenset((name, shape(name, value)) for name, value in inputs.items())

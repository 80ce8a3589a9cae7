"""Choose one row's next token, by that row's own options."""

import secrets

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from mmhandlers.models.grammar import Grammar
from mmhandlers.models.jobs import COLDEST, Sampling


class Sampler:
    def __init__(self, sampling: Sampling, penalised: list[int], seed: int, grammar: Grammar | None) -> None:
        self.grammar = grammar and grammar.fresh()
        self.temperature = sampling.temperature or 0.0
        self.samples = self.temperature > COLDEST and sampling.top_k != 1
        self.penalty = sampling.repetition_penalty or 1.0
        self.penalised = penalised
        self.seed = seed
        self.warpers = []
        if (sampling.top_k or 0) > 0:
            self.warpers.append(TopKLogitsWarper(sampling.top_k))
        if (sampling.top_p or 1) < 1:
            self.warpers.append(TopPLogitsWarper(sampling.top_p))
        self._seen: torch.Tensor | None = None
        self._generator: torch.Generator | None = None

    @property
    def takes_the_best(self) -> bool:
        """Whether the choice is the plain argmax, which is found for all rows at once."""
        return not self.samples and self.penalty == 1 and self.grammar is None

    def choose(self, logits: torch.Tensor) -> int:
        """`logits` is [vocabulary], float32."""
        if self.penalty != 1:
            logits = self._penalise(logits)
        if self.grammar:
            logits = self.grammar.mask(logits)
        token = self._draw(logits) if self.samples else int(logits.argmax())
        if self.grammar:
            self.grammar.accept(token)
        if self._seen is not None:
            self._seen[token] = True
        return token

    def _penalise(self, logits: torch.Tensor) -> torch.Tensor:
        if self._seen is None:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            self._seen[self.penalised] = True
        lowered = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
        return torch.where(self._seen, lowered, logits)

    def _draw(self, logits: torch.Tensor) -> int:
        if self._generator is None:  # one per row, so that its neighbours do not change its draws
            self._generator = torch.Generator(logits.device).manual_seed(self.seed)
        scores = logits[None] / self.temperature
        for warper in self.warpers:
            scores = warper(None, scores)
        return int(torch.multinomial(scores.softmax(dim=-1), 1, generator=self._generator))


def seed_for(sampling: Sampling | None) -> int:
    return secrets.randbits(63) if sampling is None or sampling.seed is None else sampling.seed

"""One prompt on its way through the engine: its tokens so far, and when it is finished."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from mmhandlers.engine.loops import is_looping
from mmhandlers.engine.sampler import Sampler, seed_for
from mmhandlers.engine.stopping import before_stop, ending_warnings, settled_part
from mmhandlers.errors import InferenceError, MMHandlersError
from mmhandlers.models.base import Model, Prompt
from mmhandlers.models.jobs import Embedding, FinishReason, Generation, Result
from mmhandlers.models.layout import Layout


class Row:
    def __init__(self, model: Model, prompt: Prompt, check_wanted: Callable[[], None]) -> None:
        """`check_wanted` raises one of our errors once nobody waits for the result any more."""
        self.model = model
        self.prompt = prompt
        self.check_wanted = check_wanted
        self.future: Future[Result] = Future()
        self.seed = seed_for(prompt.sampling)
        self.tokens: list[int] = []
        self.reached = 0  # the longest answer of an earlier try
        self.has_failed_alone = False
        self.restart()

    def restart(self) -> None:
        """Forget what was generated. The seed stays, so a second try gives the same tokens."""
        self.reached, self.tokens = max(self.reached, len(self.tokens)), []
        if sampling := self.prompt.sampling:
            self.sampling = sampling
            self.sampler = Sampler(
                sampling, self.model.penalised_prompt_tokens(self.prompt), self.seed, self.prompt.grammar
            )
            # A token holds at least one byte, so a stop string ends within this many.
            self._stop_reach = max((len(stop.encode()) for stop in sampling.stop), default=0) + 1

    @property
    def layout(self) -> Layout:
        assert self.prompt.layout is not None  # every prompt has one while the fast path is on
        return self.prompt.layout

    @property
    def done(self) -> bool:
        return self.future.done()

    def still_wanted(self) -> bool:
        if not self.done:
            try:
                self.check_wanted()
            except MMHandlersError as error:
                self.fail(error)
        return not self.done

    def fail(self, error: MMHandlersError) -> None:
        self.future.set_exception(error.with_traceback(None))  # a traceback would keep tensors alive

    def accept_vector(self, vector: torch.Tensor) -> None:
        if self.done:  # given up while its batch ran
            return
        if not vector.isfinite().all():
            return self.fail(self._not_finite())
        self.future.set_result(Embedding(vector=vector.float().cpu().numpy(), **self._common()))

    def accept_token(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.model.stop_ids:
            self._finish(self.tokens[:-1], "stop")
        elif (self.sampling.stop and self._wrote_a_stop()) or (
            self.sampler.grammar and self.sampler.grammar.is_complete
        ):
            self._finish(self.tokens, "stop")
        elif self.sampling.stop_loops and is_looping(self.tokens, self.model):
            self._finish(self.tokens, "repetition")
        elif len(self.tokens) >= self.sampling.max_new_tokens:
            self._finish(self.tokens, "length")
        elif self.prompt.on_text:
            self.prompt.on_text(settled_part(self.model.text_of(self.tokens), self.sampling.stop))

    def _wrote_a_stop(self) -> bool:
        tail = self.model.text_of(self.tokens[-self._stop_reach :])
        return any(stop in tail and stop in self.model.text_of(self.tokens) for stop in self.sampling.stop)

    def _finish(self, tokens: list[int], reason: FinishReason) -> None:
        text = before_stop(self.model.text_of(tokens), self.sampling.stop)
        written, common = len(self.tokens), self._common()
        common["warnings"] += ending_warnings(
            reason, written, self.prompt.length + written >= self.model.context
        )
        self.future.set_result(
            Generation(text=text, finish_reason=reason, completion_tokens=written, **common)
        )

    def _common(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt.length,
            "given": self.prompt.given,
            "warnings": self.prompt.warnings,
        }

    def _not_finite(self) -> InferenceError:
        dtype = str(self.model.network.dtype).removeprefix("torch.")
        wider = "bfloat16 or float32" if dtype == "float16" else "float32"
        advice = (
            "check the weights, as MMHANDLERS_DTYPE is the widest"
            if dtype == "float32"
            else f"set MMHANDLERS_DTYPE to {wider}"
        )
        return InferenceError(f"The model's output is not finite (NaN or infinity) in {dtype}: {advice}.")

    def advance(self, logits: torch.Tensor, best: int, is_finite: bool) -> None:
        if not is_finite:
            return self.fail(self._not_finite())
        self.accept_token(best if self.sampler.takes_the_best else self.sampler.choose(logits.float()))


def advance(rows: Sequence[Row], logits: torch.Tensor) -> None:
    """Give each unfinished row its next token. `logits` is [rows, vocabulary]."""
    peaks, best = logits.max(dim=-1)  # a NaN anywhere becomes the peak
    for row, own, token, is_finite in zip(
        rows, logits, best.tolist(), peaks.isfinite().tolist(), strict=True
    ):
        if row.still_wanted():
            row.advance(own, token, is_finite)

"""Hold an answer to a JSON Schema while it is decoded, with llguidance."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch

from mmhandlers.errors import InferenceError, InputError

# One space after a separator and none elsewhere, so that a model cannot write whitespace for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# A schema can ask the library to ignore keywords; the answer would then not validate.
STRICT = {"lenient": False, "coerce_one_of": False}
LONGEST_SCHEMA = 100_000  # characters


class Grammar:
    """Where one answer stands in its schema."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def fresh(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: torch.Tensor) -> torch.Tensor:
        known = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        allowed = torch.zeros(
            len(logits), dtype=torch.bool
        )  # an output layer may be wider than its vocabulary
        allowed[: len(known)] = known[: len(logits)] != 0
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InferenceError("The schema is too complex to enforce on this answer. Simplify it.")


class GrammarCompiler:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        try:
            from llguidance import LLMatcher, hf  # an extra
        except ImportError:
            raise InferenceError(
                "A schema needs the package llguidance. Add it to requirements.txt."
            ) from None
        self._matcher_type = LLMatcher
        self._tokenizer = hf.from_tokenizer(tokenizer, eos_token=sorted(stop_ids))

    def compile(self, schema: Mapping[str, Any]) -> Grammar:
        try:
            text = json.dumps(schema, allow_nan=False)
            if len(text) > LONGEST_SCHEMA:
                raise ValueError(f"it is longer than {LONGEST_SCHEMA} characters")
            grammar = self._matcher_type.grammar_from_json_schema(text, overrides=LAYOUT | STRICT)  # type: ignore[arg-type]
            matcher = self._matcher_type(self._tokenizer, grammar, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (TypeError, ValueError) as error:
            # The library's first line names the keyword at fault, which is the caller's way out.
            cause = str(error).partition("\n")[0][:160]
            raise InputError(
                f"Invalid schema: it cannot be enforced ({cause}). Correct or remove that part."
            ) from None
        return Grammar(matcher)

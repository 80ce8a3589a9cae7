"""Hold an answer to a JSON Schema while it is decoded, with llguidance."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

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

    def allowed(self, width: int) -> np.ndarray:
        """One bit for each of `width` tokens, lowest first: whether it may come next."""
        known = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        bits = np.zeros(-(-width // 8), np.uint8)  # an output layer may be wider than its vocabulary
        bits[: len(known)] = known[: len(bits)]
        return bits

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError("it is too complex to enforce on this answer. Simplify it.", field="schema")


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
                f"it cannot be enforced ({cause}). Correct or remove that part.", field="schema"
            ) from None
        compiled = Grammar(matcher)
        compiled.fresh().allowed(0)  # most that are too complex fail here, off the engine's thread
        return compiled

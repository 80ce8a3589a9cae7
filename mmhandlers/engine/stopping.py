"""Where an answer's text ends, and what the caller is told when that was not the model's choice."""

from collections.abc import Sequence

from mmhandlers.models.jobs import FinishReason


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def settled_part(text: str, stops: Sequence[str]) -> str:
    """Of an unfinished text: without half a character, or what may turn out to open a stop string."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    openings = (end for stop in stops for end in range(len(stop)) if text.endswith(stop[:end]))
    return text[: len(text) - max(openings, default=0)]


def ending_warnings(reason: FinishReason, written: int, fills_context: bool) -> tuple[str, ...]:
    if reason == "repetition":
        return ("The model fell into repeating itself and was stopped. Try a 'repetition_penalty'.",)
    if reason == "length" and fills_context:
        return (f"The answer was cut after {written} tokens, at the end of the model's context.",)
    if reason == "length":
        return (f"The answer was cut after {written} tokens. Raise 'max_new_tokens' for the rest.",)
    return ()

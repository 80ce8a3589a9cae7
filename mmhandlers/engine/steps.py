"""The three kinds of pass that the scheduler asks for, and how large each may be."""

from dataclasses import dataclass

from mmhandlers.engine.sequence import Chunk, MediumSpan, Sequence

SMALLEST_CHUNK = 64  # tokens; a pass that runs out of memory at this size is not halved again
GOOD_STEPS = 8  # after which a limit that a failure lowered rises a little


@dataclass(frozen=True)
class Encode:
    """Turn media into features."""

    media: list[tuple[Sequence, MediumSpan]]

    @property
    def sequences(self) -> list[Sequence]:
        return list(dict.fromkeys(sequence for sequence, _ in self.media))

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for _, span in self.media)


@dataclass(frozen=True)
class Forward:
    """Run the text decoder."""

    chunks: list[Chunk]

    @property
    def sequences(self) -> list[Sequence]:
        return [chunk.sequence for chunk in self.chunks]

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


class Prefill(Forward):
    """Tokens that are known: a prompt, or an answer that was put back."""


class Decode(Forward):
    """The newest token of each sequence, and any draft of those that follow it."""


Step = Encode | Prefill | Decode


@dataclass(frozen=True)
class Budgets:
    sequences: int
    prefill_tokens: int  # in one pass, while nobody else waits
    shared_prefill_tokens: int  # while somebody does
    encoder_share: float  # of either, for one call of a tower, which always takes at least one medium
    patience: float  # seconds of others' prompts that a sequence stands by for


class Backoff:
    """A limit that halves after a failure, and climbs back while steps go well."""

    def __init__(self, usual: int) -> None:
        self.usual = self.value = usual
        self._good_steps = 0

    def halve(self, failed_at: int) -> None:
        self.value, self._good_steps = max(1, failed_at // 2), 0

    def succeed(self) -> None:
        self._good_steps += 1
        if self._good_steps % GOOD_STEPS == 0:
            self.value = min(self.usual, self.value + max(1, self.value // 8))

    def reset(self) -> None:
        self.value = self.usual

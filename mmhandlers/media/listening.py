"""Which sound of a file to hear."""

import math
from dataclasses import dataclass, replace

MARGIN_SECONDS = 0.25  # read on each side of a stretch, for the resampler's filter


@dataclass(frozen=True)
class Listening:
    start: float = 0.0  # seconds on the file's clock
    end: float = math.inf
    track: int | None = None  # from 1; None is the one that a player takes
    channel: int | None = None  # from 1; None mixes them all
    separate: bool = False  # each channel is a recording of its own

    @property
    def is_whole(self) -> bool:
        return not self.start and self.end == math.inf

    @property
    def since(self) -> int:
        """Where reading begins: on a whole second, where the samples of every rate fall together."""
        return max(math.floor(self.start - MARGIN_SECONDS), 0)

    @property
    def until(self) -> float:
        return self.end + MARGIN_SECONDS

    def counted_from(self, offset: float) -> "Listening":
        """The same choice, in seconds from a sound that begins at `offset`."""
        return replace(self, start=max(self.start - offset, 0), end=self.end - offset)


EVERYTHING = Listening()

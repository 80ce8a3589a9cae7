"""Find the stretches of a recording in which somebody speaks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from mmhandlers.media.parts import Audio
from mmhandlers.media.spool import page_out
from mmhandlers.network.voice_detector import FRAME, RATE, VoiceDetector

FRAME_SECONDS = FRAME / RATE
BLOCK = 2_000  # frames
BEGINS, ENDS = 0.5, 0.35  # chances of speech
SHORTEST_PAUSE = 0.1  # seconds
PHRASE_PAUSE = 0.5  # stretches nearer than this are believed or doubted together
PASSAGE_PAUSE = 6.0  # between two certain phrases, less proof is asked of a third
SURE, SURE_FRAMES = 0.97, 15  # two clear words reach this, and notes seldom do
SHORTEST_WORD, LONGEST_NOTES = 0.15, 1.5  # seconds
STANDS_OUT, STANDS_OUT_IN_A_PASSAGE = 2, 1.5  # in amplitude
NEAR = 31  # frames on each side
LEVEL, MOST_GAIN = 0.05, 100  # faint sound is raised, or the detector would miss it


class Span(NamedTuple):
    start: float  # seconds on the recording's clock
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def find_speech(audio: Audio, detector: VoiceDetector) -> list[Span]:
    loudness = np.concatenate([_frames(block).std(axis=1) for block in blocks_of(audio)])
    loudest = sliding_window_view(np.pad(loudness, NEAR), 2 * NEAR + 1).max(axis=1)
    gains = np.split(LEVEL / loudest.clip(LEVEL / MOST_GAIN, LEVEL), range(BLOCK, len(loudest), BLOCK))
    levelled = (_frames(block) * gain[:, None] for block, gain in zip(blocks_of(audio), gains, strict=True))
    chances = np.concatenate(list(detector.probabilities(frames.ravel() for frames in levelled)))
    edges = np.flatnonzero(np.diff(chances > ENDS, prepend=False, append=False)).reshape(-1, 2).tolist()
    likely = (Span(first, stop) for first, stop in edges if chances[first:stop].max() > BEGINS)
    spans = joined(likely, SHORTEST_PAUSE / FRAME_SECONDS)
    return [
        Span(*(min(audio.start + frame * FRAME_SECONDS, audio.end) for frame in span))
        for phrase in _believed(joined(spans, PHRASE_PAUSE / FRAME_SECONDS), chances, loudness)
        for span in within(spans, phrase)
    ]


def blocks_of(audio: Audio) -> Iterator[np.ndarray]:
    """Go through a recording within its request's time, with one block in memory."""
    for first in range(0, len(audio.samples), BLOCK * FRAME):
        if audio.budget:
            audio.budget.check_time()
        yield audio.samples[first : first + BLOCK * FRAME]
        page_out(audio.samples)


def joined(spans: Iterable[Span], pause: float) -> list[Span]:
    """Join spans, given in order, that are no more than `pause` apart."""
    whole: list[Span] = []
    for span in spans:
        if whole and span.start - whole[-1].end <= pause:
            whole[-1] = Span(whole[-1].start, max(whole[-1].end, span.end))
        else:
            whole.append(span)
    return whole


def within(spans: Sequence[Span], bounds: Span) -> list[Span]:
    """Cut ordered spans to what lies inside the bounds."""
    first = bisect_right(spans, bounds.start, key=lambda span: span.end)
    stop = bisect_left(spans, bounds.end, key=lambda span: span.start)
    return [Span(max(span.start, bounds.start), min(span.end, bounds.end)) for span in spans[first:stop]]


def between(spans: Sequence[Span], bounds: Span) -> list[Span]:
    """Give what ordered spans leave of the bounds."""
    edges = [bounds.start, *(edge for span in within(spans, bounds) for edge in span), bounds.end]
    return [Span(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if end > start]


def seconds_of(spans: Iterable[Span]) -> float:
    return sum(span.seconds for span in spans)


def on_the_clock(spans: Sequence[Span], times: ArrayLike) -> list[float]:
    """Turn seconds into the spans, heard one straight after another, into the recording's own time."""
    offsets = [0, *accumulate(span.seconds for span in spans)]
    return np.interp(np.asarray(times), np.repeat(offsets, 2)[1:-1], np.ravel(spans)).tolist()


def _believed(phrases: list[Span], chances: np.ndarray, loudness: np.ndarray) -> Iterator[Span]:
    """Tell phrases from a few notes. One that is brief and unclear must be louder than its background."""
    certain, possible = [], []
    for phrase in phrases:
        first, stop = map(int, phrase)
        own = loudness[first:stop][chances[first:stop] > ENDS]
        sides = (slice(max(first - NEAR, 0), first), slice(stop, stop + NEAR))
        around = (loudness[side][chances[side] <= ENDS] for side in sides)
        background = [np.median(each) for each in around if len(each)] or [0]
        seconds, level = len(own) * FRAME_SECONDS, np.median(own)
        is_clear = (chances[first:stop] > SURE).sum() >= SURE_FRAMES or seconds > LONGEST_NOTES
        if is_clear or (seconds >= SHORTEST_WORD and level > STANDS_OUT * max(background)):
            certain.append(phrase)
        elif level > STANDS_OUT_IN_A_PASSAGE * min(background):
            possible.append(phrase)
    for passage in joined(certain, PASSAGE_PAUSE / FRAME_SECONDS):
        yield from sorted(within(certain, passage) + within(possible, passage))


def _frames(block: np.ndarray) -> np.ndarray:
    return np.pad(block, (0, -len(block) % FRAME)).reshape(-1, FRAME)

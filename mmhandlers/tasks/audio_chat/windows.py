"""Pack speech into windows that a model hears whole, and map their times back to the recording's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmhandlers.media.parts import Audio
from mmhandlers.media.pauses import cut_at_pauses, is_silence
from mmhandlers.media.spool import page_out
from mmhandlers.tasks.audio_chat.speech import Span, joined, within

MARGIN = 0.3  # seconds heard on each side of speech, for a soft first or last sound
KEPT_PAUSE = 0.4  # between two margins; a longer one is cut out
EARLIEST_CUT = 0.7  # of a full window
SENTENCE_PAUSE = 0.6  # seconds; a longer one is no better a place to cut


@dataclass(frozen=True)
class Window:
    recording: Audio
    bounds: Span
    speech: tuple[Span, ...] | None = None  # None with no detector: all is heard

    @property
    def pieces(self) -> list[Span]:
        """The stretches that are heard, one straight after another."""
        if self.speech is None:
            return [self.bounds]
        padded = (Span(span.start - MARGIN, span.end + MARGIN) for span in self.speech)
        return within(joined(padded, KEPT_PAUSE), self.bounds)

    @property
    def spoken(self) -> Sequence[Span]:
        return (self.bounds,) if self.speech is None else self.speech

    def audio(self) -> Audio:
        samples = np.concatenate([_stretch(self.recording, piece).samples for piece in self.pieces])
        page_out(self.recording.samples)
        return replace(self.recording, samples=samples, start=self.pieces[0].start)

    def part(self, bounds: Span) -> "Window":
        speech = None if self.speech is None else tuple(within(self.speech, bounds))
        return Window(self.recording, bounds, speech)


def windows_of_speech(audio: Audio, speech: list[Span], longest: float) -> Iterator[Window]:
    """Fill each window nearly to `longest` seconds, and end it in a good pause."""
    spans = [piece for span in speech for piece in _in_pieces(audio, span, longest / 2)]
    first, start = 0, audio.start
    while first < len(spans):
        stop = _best_stop(spans, first, longest)
        end = (spans[stop - 1].end + spans[stop].start) / 2 if stop < len(spans) else audio.end
        yield Window(audio, Span(start, end), tuple(spans[first:stop]))
        first, start = stop, end


def windows_of_everything(audio: Audio, longest: float) -> Iterator[Window]:
    """Cut at the quietest moments, and leave out only a quiet, steady hiss."""
    for span in _in_pieces(audio, Span(audio.start, audio.end), longest):
        if not is_silence(_stretch(audio, span).samples, audio.rate):
            yield Window(audio, span)
        page_out(audio.samples)


def _best_stop(spans: list[Span], first: int, longest: float) -> int:
    length, scores = 2 * MARGIN, dict[int, float]()
    for stop in range(first + 1, len(spans) + 1):
        length += spans[stop - 1].seconds
        if length > longest - 0.01 and scores:
            break
        if stop == len(spans):
            return stop
        pause = spans[stop].start - spans[stop - 1].end
        full = length / longest
        scores[stop] = full + min(pause, SENTENCE_PAUSE) * (1 - EARLIEST_CUT) / SENTENCE_PAUSE
        length += pause if pause <= 2 * MARGIN + KEPT_PAUSE + 0.001 else 2 * MARGIN
    return max(scores, key=scores.__getitem__)


def _in_pieces(audio: Audio, span: Span, longest: float) -> list[Span]:
    if span.seconds <= longest:
        return [span]
    own = _stretch(audio, span)
    ranges = cut_at_pauses(own.samples, own.rate, longest)
    return [Span(own.start + first / own.rate, own.start + stop / own.rate) for first, stop in ranges]


def _stretch(audio: Audio, span: Span) -> Audio:
    return audio.between(*(round((time - audio.start) * audio.rate) for time in span))

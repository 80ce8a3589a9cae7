"""Find speech that a transcript does not account for, and the stretches in which to hear it again."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from mmhandlers.tasks.audio_chat.speech import Span, between, joined, seconds_of, within
from mmhandlers.tasks.audio_chat.transcript import UNSPACED_LETTER, Attempt, Segment, Word
from mmhandlers.tasks.audio_chat.windows import Window

SMALLEST_HOLE = 1.5  # seconds of speech; less is a breath, an "um" or a loose time
# The longest that a word is believed to last, in seconds: at least, and more for each letter or digit.
ANY_WORD, LETTER, DIGIT = 0.7, 0.08, 0.5
HALVED = 6.0  # seconds of speech; a model invents words for a scrap
NEAR = 0.2  # seconds by which a word's time may miss a pause


def holes_in(segments: Sequence[Segment], attempt: Attempt, window: Window) -> list[Span]:
    """Find speech under no word. A word that is drawn out past belief lies over speech that was skipped."""
    if window.speech is None:  # then only the model can tell that it did not reach the end
        rest = Span(segments[-1].span.end if segments else window.bounds.start, window.bounds.end)
        return [rest] if attempt.is_unfinished and rest.seconds >= SMALLEST_HOLE else []
    words = [word for segment in segments for word in segment.words]
    drawn_out = [word for word in words if word.end - word.start > _longest(word)]
    holes = []
    for gap in between(
        [Span(word.start, word.end) for word in words if word not in drawn_out], window.bounds
    ):
        speech = within(window.speech, gap)
        explained = sum(_longest(word) for word in drawn_out if gap.start <= word.start < gap.end)
        if speech and (seconds_of(speech) - explained >= SMALLEST_HOLE or not words):
            holes.append(Span(speech[0].start, speech[-1].end))
    return holes


def speech_until(window: Window) -> float:
    """Give the time into the window at which ending would leave no hole."""
    if not window.speech:
        return 0
    rest = SMALLEST_HOLE
    for span in reversed(window.speech):
        at, rest = span.end - rest, rest - span.seconds
        if rest <= 0:
            return seconds_of(within(window.pieces, Span(window.bounds.start, at)))
    return 0


def stretches_around(holes: Sequence[Span], window: Window) -> list[Span]:
    """Widen holes to pauses, so that no word is cut in two. A whole window is halved, to be heard anew."""
    if window.speech is None:
        return [hole for hole in holes if hole != window.bounds]
    start, end = window.bounds
    pauses = [Span(one.end, other.start) for one, other in pairwise(window.spoken)]
    widened = (
        Span(
            max((_middle(each) for each in pauses if each.start <= hole.start + NEAR), default=start),
            min((_middle(each) for each in pauses if each.end >= hole.end - NEAR), default=end),
        )
        for hole in holes
    )
    stretches = joined((each for each in widened if each.seconds > 0), 0)
    stretches = [each for each in stretches if within(window.speech, each)]
    if stretches != [window.bounds]:
        return stretches
    middle = _middle(Span(window.spoken[0].start, window.spoken[-1].end))
    cuts = sorted(map(_middle, pauses), key=lambda cut: abs(cut - middle))[
        : seconds_of(window.spoken) > HALVED
    ]
    return [half for cut in cuts for half in (Span(start, cut), Span(cut, end))]


def inside(segments: Sequence[Segment], stretch: Span) -> list[Segment]:
    """Keep the words whose middles lie in a stretch."""

    def is_inside(word: Word) -> bool:
        return stretch.start <= (word.start + word.end) / 2 < stretch.end

    return [
        replace(segment, words=tuple(words))
        for segment in segments
        for is_kept, words in groupby(segment.words, is_inside)
        if is_kept
    ]


def _longest(word: Word) -> float:
    syllables = sum(map(str.isdigit, word.text)) + len(UNSPACED_LETTER.findall(word.text))
    return ANY_WORD + LETTER * len(word.text) + DIGIT * syllables


def _middle(span: Span) -> float:
    return (span.start + span.end) / 2

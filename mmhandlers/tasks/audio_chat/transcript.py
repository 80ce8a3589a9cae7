"""Words and segments with their times, made from what a model wrote for a window."""

import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from mmhandlers.processing.jobs import Generation, TimedToken, Transcription
from mmhandlers.tasks.audio_chat.speech import Span, joined, on_the_clock, seconds_of, within
from mmhandlers.tasks.audio_chat.windows import Window

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han, which have no spaces between words.
UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")
UNIT = re.compile(rf"\s*(?:[{UNSPACED}]|[^\s{UNSPACED}]+)")
NOT_ABBREVIATED = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)"
SENTENCE_END = re.compile(NOT_ABBREVIATED + "[.!?…。！？؟।][\"'”’»」』)]*$")  # noqa: RUF001
INSIDE_A_WORD = 0.25  # seconds; no word has a longer pause
LONG_PAUSE = 2.0  # no segment has one
FASTEST = 15  # words a second
# Whisper's own tests of an answer.
REPETITIVE, UNLIKELY, NO_SPEECH = 2.4, -1.0, 0.6


@dataclass(frozen=True)
class Word:
    text: str  # with the space before it
    start: float
    end: float
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Attempt:
    """One answer for a window."""

    result: Generation
    text: str
    language: str | None
    temperature: float
    language_probability: float
    really_repeats: bool = False

    @property
    def compression_ratio(self) -> float:
        text = self.text.encode()
        return len(text) / len(zlib.compress(text))

    @property
    def avg_logprob(self) -> float:
        return avg_logprob(self.result.tokens) if isinstance(self.result, Transcription) else 0.0

    @property
    def no_speech_prob(self) -> float:
        return self.result.no_speech_probability if isinstance(self.result, Transcription) else 0.0

    @property
    def loops(self) -> bool:
        is_repetitive = self.compression_ratio > REPETITIVE and not self.really_repeats
        return is_repetitive or self.result.finish_reason == "repetition"

    @property
    def is_unfinished(self) -> bool:
        is_open = isinstance(self.result, Transcription) and self.result.ends_in_a_segment
        return is_open or self.loops or self.result.finish_reason == "length"

    @property
    def is_doubtful(self) -> bool:
        return self.loops or self.avg_logprob < UNLIKELY

    @property
    def is_not_speech(self) -> bool:
        return self.no_speech_prob > NO_SPEECH and self.avg_logprob < UNLIKELY


@dataclass(frozen=True)
class Segment:
    words: tuple[Word, ...]
    attempt: Attempt
    channel: int

    @property
    def span(self) -> Span:
        return Span(self.words[0].start, self.words[-1].end)

    @property
    def text(self) -> str:
        return "".join(word.text for word in self.words).strip()

    @property
    def is_doubtful(self) -> bool:
        """Tell whether its answer failed Whisper's tests, or its words have no sound to belong to."""
        return self.attempt.is_doubtful or len(self.words) > 3 + FASTEST * self.span.seconds


def avg_logprob(tokens: Sequence[TimedToken]) -> float:
    return sum(token.logprob for token in tokens) / max(len(tokens), 1)


def segments_of(attempt: Attempt, window: Window, text_of: Callable[[list[int]], str]) -> list[Segment]:
    """Cut where the model did, and at long pauses. A model that gives no times has one segment a window."""
    if isinstance(attempt.result, Transcription):
        runs = groupby(attempt.result.tokens, lambda token: bool(text_of([token.id])))
        groups = [list(_words(_units(list(run), text_of))) for is_text, run in runs if is_text]
        groups = _up_to(groups, len(attempt.result.text))
        if len(groups) == 1:  # as from a fine-tune that marks no segments
            ends = [at for at, word in enumerate(groups[0], 1) if SENTENCE_END.search(word.text)]
            groups = [groups[0][first:stop] for first, stop in pairwise([0, *ends, len(groups[0])])]
        groups = [list(part) for words in groups for part in at_pauses(_placed(words, window), LONG_PAUSE)]
    else:
        groups = [_spread(list(_words(Word(unit, 0, 0) for unit in UNIT.findall(attempt.text))), window)]
    return [Segment(tuple(words), attempt, window.recording.channel) for words in groups if words]


def at_pauses(words: Sequence[Word], pause: float) -> list[Sequence[Word]]:
    cuts = [at for at in range(1, len(words)) if words[at].start - words[at - 1].end > pause]
    return [words[first:stop] for first, stop in pairwise([0, *cuts, len(words)])]


def joined_text(texts: Iterable[str]) -> str:
    """Join with spaces, except between letters of a script that has none."""
    pieces: list[str] = []
    for text in filter(None, texts):
        is_close = not pieces or (UNSPACED_LETTER.search(pieces[-1][-2:]) and UNSPACED_LETTER.match(text))
        pieces.append(text if is_close else f" {text}")
    return "".join(pieces)


def _up_to(groups: list[list[Word]], letters: int) -> list[list[Word]]:
    """Leave out a stop string, which is in the tokens but not in the text."""
    kept: list[list[Word]] = []
    for words in groups:
        kept.append([])
        for word in words:
            if (text := word.text[: max(letters, 0)]).strip():
                kept[-1].append(replace(word, text=text))
            letters -= len(word.text)
    return kept


def _units(tokens: list[TimedToken], text_of: Callable[[list[int]], str]) -> Iterator[Word]:
    """Gather tokens into whole characters."""
    first = 0
    for stop in range(1, len(tokens) + 1):
        ids = [token.id for token in tokens[first:stop]]
        if not (text := text_of(ids)).endswith("\ufffd") or stop == len(tokens):
            yield Word(text, tokens[first].start, tokens[stop - 1].end, tuple(ids))
            first = stop


def _words(units: Iterable[Word]) -> Iterator[Word]:
    """Gather units into words. Punctuation joins its neighbour, and takes no time."""
    word = None
    for unit in units:
        if word and _is_spoken(word.text) and _opens_a_word(unit.text, word.text):
            yield word
            word = None
        if word:
            start = word.start if _is_spoken(word.text) else unit.start
            end = unit.end if _is_spoken(unit.text) else max(word.end, start)
            unit = Word(word.text + unit.text, start, end, word.tokens + unit.tokens)
        word = unit
    if word and word.text.strip():
        yield word


def _is_spoken(text: str) -> bool:
    return any(unicodedata.category(letter)[0] in "LNM" for letter in text)


def _opens_a_word(text: str, before: str) -> bool:
    if text[0].isspace():
        return text.strip() not in ("?", "!", ":", ";", "»", "%")  # as French spaces them
    kind = unicodedata.category(text[0])
    is_unspaced = UNSPACED_LETTER.match(text) or UNSPACED_LETTER.search(before[-2:])
    return bool(is_unspaced) and (kind in ("Ps", "Pi") or (kind[0] in "LN" and kind != "Lm"))


def _placed(words: list[Word], window: Window) -> list[Word]:
    """Put words on the recording's clock. One that reaches over a pause keeps its longer side."""
    times = on_the_clock(window.pieces, [time for word in words for time in (word.start, word.end)])
    phrases, placed = joined(window.spoken, INSIDE_A_WORD), list[Word]()
    for word, span in zip(words, map(Span, times[::2], times[1::2]), strict=True):
        start, end = max(within(phrases, span), key=lambda each: each.seconds, default=span)
        placed.append(replace(word, start=start, end=end))
    return placed


def _spread(words: list[Word], window: Window) -> list[Word]:
    """Estimate times, by sharing the speech among the letters."""
    letters = np.cumsum([0, *(len(word.text) for word in words)])
    shares = letters / max(letters[-1], 1) * seconds_of(window.spoken)
    times = on_the_clock(window.spoken, shares)
    return [
        replace(word, start=start, end=end) for word, (start, end) in zip(words, pairwise(times), strict=True)
    ]

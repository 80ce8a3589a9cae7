"""Cut timed words into cues, and write them as SRT or WebVTT."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

from mmhandlers.tasks.audio_chat.transcript import SENTENCE_END, Segment, Word, at_pauses, joined_text

LINE = 42  # characters
WIDE = LINE / 16  # a line holds 16 Chinese, Japanese or Korean ones
SHORTEST, LONGEST = 5 / 6, 7.0  # seconds
BETWEEN, LINGER = 2 / 24, 0.5  # seconds between two cues, and past the speech
READING_SPEED = 17  # characters a second
PAUSE = 1.0  # seconds; no cue waits so long for its next word
CLAUSE_END = re.compile("[,;:–—、，；：،]$")  # noqa: RUF001
# In English, a break is good before the first kind, and bad after either.
OPENERS = {"and", "but", "or", "because", "that", "which", "who", "when", "if", "as", "to", "of", "in", "on"}
OPENERS |= {"at", "for", "with", "from", "by", "is", "are", "was", "were", "has", "have", "had", "will"}
DETERMINERS = {"a", "an", "the", "my", "your", "his", "our", "their", "its"}
# SRT has no escapes. An invisible joiner keeps a player from reading these as a tag, a style or a time.
SRT_MARKUP = re.compile(r"<(?=[\w/])|\{(?=\\|\w:)|--(?=>)")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def subtitles(segments: Sequence[Segment], form: str, labels_channels: bool, end: float) -> str:
    """`end` is the recording's. Each channel is cut alone, so two that speak at once are both on screen."""
    cues: list[Cue] = []
    for channel, own in groupby(sorted(segments, key=lambda each: each.channel), lambda each: each.channel):
        cues += cues_of(list(_spaced(own)), f"[{channel}] " * labels_channels, end)
    blocks = [_block(number, cue, form) for number, cue in enumerate(sorted(cues), 1)]
    return "".join(f"{block}\n\n" for block in ["WEBVTT"] * (form == "vtt") + blocks)


def cues_of(words: Sequence[Word], label: str, end: float) -> list[Cue]:
    groups = [
        part
        for phrase in at_pauses(words, PAUSE)
        for sentence in _sentences(phrase)
        for part in _fitting(sentence, label)
    ]
    cues: list[Cue] = []
    for at, group in enumerate(groups):
        start, lines = max(group[0].start, cues[-1].end if cues else 0), _lines(group, label)
        to_read = max(SHORTEST, sum(map(_width, lines)) / READING_SPEED)
        latest = groups[at + 1][0].start - BETWEEN if at + 1 < len(groups) else end
        stop = min(max(group[-1].end + LINGER, start + to_read), start + LONGEST, latest)
        cues.append(Cue(start, max(stop, start + BETWEEN), lines))
    return cues


def _spaced(segments: Iterator[Segment]) -> Iterator[Word]:
    """Give the words, with a space before each segment's first unless its script has none."""
    before = ""
    for segment in segments:
        first, *rest = segment.words
        yield replace(first, text=joined_text([before, first.text.strip()])[len(before) :])
        yield from rest
        before = segment.text


def _sentences(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Cut after each sentence that has time to be read before the next begins."""
    first = 0
    for stop in range(1, len(words)):
        if SENTENCE_END.search(words[stop - 1].text) and _has_time(words[first], words[stop]):
            yield words[first:stop]
            first = stop
    yield from filter(None, [words[first:]])


def _has_time(first: Word, following: Word) -> bool:
    return following.start - first.start >= SHORTEST + BETWEEN


def _fitting(words: Sequence[Word], label: str) -> list[Sequence[Word]]:
    """Halve at the best break until each part fits the screen and the time."""
    is_brief = words[-1].end - words[0].start <= LONGEST
    if len(words) == 1 or (is_brief and max(map(_width, _lines(words, label))) <= LINE):
        return [words]
    costs = _break_costs(words, label)
    at = min(costs, key=lambda at: costs[at] + (not _has_time(words[0], words[at])))
    return _fitting(words[:at], label) + _fitting(words[at:], label)


def _lines(words: Sequence[Word], label: str) -> list[str]:
    if len(words) == 1 or _width(label + _text(words)) <= LINE:
        return [label + _text(words)]
    costs = _break_costs(words, label)
    choices = {
        at: [label + _text(words[:at]), _text(words[at:])]
        for at in sorted(costs, key=costs.__getitem__)[:LINE]
    }
    return min(choices.values(), key=lambda lines: max(LINE, *map(_width, lines)))


def _break_costs(words: Sequence[Word], label: str) -> dict[int, float]:
    """Rate a break before each word, by its distance from the middle and by the grammar there."""
    widths = list(accumulate((_width(word.text) for word in words), initial=_width(label)))
    return {
        at: 2 * abs(widths[at] / widths[-1] - 0.5) + _awkwardness(words[at - 1], words[at])
        for at in range(1, len(words))
    }


def _awkwardness(before: Word, after: Word) -> float:
    last, first = before.text.strip(), after.text.strip()
    if SENTENCE_END.search(last) or CLAUSE_END.search(last):
        return 0
    if last.lower() in DETERMINERS | OPENERS or (last[:1].isupper() and first[:1].isupper()):  # or in a name
        return 1
    return 0.35 if first.lower() in OPENERS or after.start - before.end > 0.3 else 0.55


def _text(words: Sequence[Word]) -> str:
    return " ".join("".join(word.text for word in words).split())  # also of line breaks


def _width(text: str) -> float:
    letters = (letter for letter in text if unicodedata.category(letter) != "Mn")
    return sum(WIDE if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)


def _block(number: int, cue: Cue, form: str) -> str:
    times, text = " --> ".join(map(_stamp, cue[:2])), "\n".join(cue.lines)
    if form == "vtt":
        return f"{times}\n{html.escape(text, quote=False)}"
    return "\n".join([str(number), times.replace(".", ","), SRT_MARKUP.sub("\\g<0>\u2060", text)])


def _stamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"

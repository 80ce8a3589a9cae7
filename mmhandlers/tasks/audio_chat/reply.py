"""A transcript as the caller gets it: text or subtitles, times, the language, and what is in doubt."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from mmhandlers.media.parts import Audio
from mmhandlers.processing.audio import AudioPrompts
from mmhandlers.tasks.audio_chat.hearing import Heard
from mmhandlers.tasks.audio_chat.options import AudioOptions
from mmhandlers.tasks.audio_chat.speech import Span, between, joined, seconds_of
from mmhandlers.tasks.audio_chat.subtitles import subtitles
from mmhandlers.tasks.audio_chat.transcript import Segment, joined_text

NOTABLE = 10.0  # seconds without speech; a shorter stretch is a pause
GUESS = 0.5  # the chance of a language
MOST_NAMED = 12  # stretches in a warning


def transcript_reply(
    recordings: list[Audio], heard: list[Heard], options: AudioOptions, model: AudioPrompts
) -> dict[str, Any]:
    segments = [segment for each in heard for segment in each.segments]
    if options.is_separate:
        segments.sort(key=lambda segment: segment.span.start)
    reply: dict[str, Any] = {"generated_text": _text(heard, segments, options, recordings[0].end)}
    reply["language"] = _main_language(segments)
    if options.timestamps or options.is_separate:
        reply["segments"] = [_segment(each, options) for each in segments]
    elif options.segments or len(heard) > 1 or recordings[0].seconds > model.window_seconds:
        reply["segments"] = [_window(each) for each in heard]
    if options.timestamps == "word":
        reply["words"] = [
            {**_times(Span(word.start, word.end)), "text": word.text.strip(), **_channel(segment, options)}
            for segment in segments
            for word in segment.words
        ]
    if options.details:
        reasons = (_finish_reason(each) for each in heard)
        reply["finish_reason"] = next((reason for reason in reasons if reason != "stop"), "stop")
        reply["given"] = {"audio": [_times(piece) for each in heard for piece in each.window.pieces]}
        reply["duration"] = round(sum(audio.seconds for audio in recordings if audio.channel == 1), 3)
    warnings = [*_without_speech(recordings, heard, options), *_doubts(recordings, heard, options)]
    if options.subtitles and segments and not model.times_words:
        warnings.append("This model gives no times, so those of cues within a segment are estimates.")
    return reply | {"warnings": warnings}


def _text(heard: list[Heard], segments: list[Segment], options: AudioOptions, end: float) -> str:
    if options.subtitles:
        return subtitles(segments, options.subtitles, options.is_separate, end)
    if not options.is_separate:
        return " ".join(each.text for each in heard if each.text)
    turns = groupby(segments, lambda segment: segment.channel)
    return "\n".join(f"[{channel}] {joined_text(each.text for each in own)}" for channel, own in turns)


def _main_language(segments: list[Segment]) -> str | None:
    words = Counter(each.attempt.language for each in segments for _ in each.words if each.attempt.language)
    return max(words, key=words.__getitem__, default=None)


def _finish_reason(heard: Heard) -> str:
    return heard.attempt.result.finish_reason if heard.holes or heard.is_cut else "stop"


def _window(heard: Heard) -> dict[str, Any]:
    pieces = heard.window.pieces
    return _times(Span(pieces[0].start, pieces[-1].end)) | {
        "text": heard.text,
        "finish_reason": _finish_reason(heard),
        "language": heard.attempt.language,
    }


def _segment(segment: Segment, options: AudioOptions) -> dict[str, Any]:
    attempt = segment.attempt
    entry = _times(segment.span) | {
        "text": segment.text,
        "finish_reason": attempt.result.finish_reason,
        "language": attempt.language,
        **_channel(segment, options),
    }
    if options.details:
        figures = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
        entry |= {name: round(getattr(attempt, name), 4) for name in figures}
        entry["tokens"] = [token for word in segment.words for token in word.tokens]
    return entry


def _times(span: Span) -> dict[str, Any]:
    return {"start": round(span.start, 3), "end": round(span.end, 3)}


def _channel(segment: Segment, options: AudioOptions) -> dict[str, int]:
    return {"channel": segment.channel} if options.is_separate else {}


def _without_speech(recordings: list[Audio], heard: list[Heard], options: AudioOptions) -> Iterator[str]:
    """Name what was not given to the model. A channel that rests while another speaks is no news."""
    for audio in (each for each in recordings if each.channel == 1):
        own = (each.window for each in heard if options.is_separate or each.window.recording is audio)
        pieces = joined(sorted(piece for window in own for piece in window.pieces), 0)
        gaps = between(pieces, Span(audio.start, audio.end))
        if not (gaps := [gap for gap in gaps if gap.seconds >= NOTABLE or not pieces]):
            continue
        amount, where = f"{seconds_of(gaps):.1f} s of silence", _named(gaps)
        where += f" of {audio.field}" * (len(recordings) > 1 and not options.is_separate)
        if options.vad is False:
            yield f"{amount} were not given to the model, which would invent words for it: {where}."
        else:
            yield (
                f"{amount}, noise or music had no speech to transcribe: {where}. "
                "If that is wrong, as it can be for singing, set 'vad': false."
            )


def _doubts(recordings: list[Audio], heard: list[Heard], options: AudioOptions) -> Iterator[str]:
    for audio in recordings:
        own = [each for each in heard if each.window.recording is audio]
        source = f" of channel {audio.channel}" if options.is_separate else f" of {audio.field}"
        source *= len(recordings) > 1
        if holes := [hole for each in own for hole in each.holes]:
            yield f"There may be speech that the transcript lacks at {_named(holes)}{source}."
        doubtful = (segment.span for each in own for segment in each.segments if segment.is_doubtful)
        if spans := joined(doubtful, NOTABLE / 2):
            yield f"The model was unsure of its words, or repeated itself, at {_named(spans)}{source}."
        known = {each.attempt.language for each in own if each.attempt.language_probability >= GUESS}
        guessed = (each.window.bounds for each in own if each.text and each.attempt.language not in known)
        if spans := joined(guessed, 0):
            yield f"The language is a guess at {_named(spans)}{source}. If you know it, give 'language'."
        yield from (warning for each in own if each.is_cut for warning in each.attempt.result.warnings)


def _named(spans: Sequence[Span]) -> str:
    names = [f"{span.start:.1f} to {span.end:.1f} s" for span in spans[:MOST_NAMED]]
    return ", ".join(names) + (f" and {len(spans) - MOST_NAMED} more places" if spans[MOST_NAMED:] else "")

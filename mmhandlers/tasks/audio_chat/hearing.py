"""Hear each window of one recording until it is final: its language, the fall-back, and what it missed."""

import math
from collections import Counter, defaultdict
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from mmhandlers.media.parts import Message
from mmhandlers.processing.audio import AudioPrompts
from mmhandlers.processing.jobs import Generation, Transcribe, Transcription
from mmhandlers.processing.spoken import language_code
from mmhandlers.tasks.audio_chat.coverage import holes_in, inside, speech_until, stretches_around
from mmhandlers.tasks.audio_chat.options import AudioOptions
from mmhandlers.tasks.audio_chat.speech import Span, seconds_of
from mmhandlers.tasks.audio_chat.transcript import Attempt, Segment, avg_logprob, joined_text, segments_of
from mmhandlers.tasks.audio_chat.windows import Window

T = TypeVar("T")
Asking = Generator[list[Any], Any, T]

TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
DEEPEST = 3  # times that a stretch is heard again
SURE_LANGUAGE, ENOUGH_SPEECH = 0.7, 5.0  # a chance, and seconds
# A short window keeps its own language if that is so likely, and its text so much likelier in it.
CLEAR_LANGUAGE, CLEAR_MARGIN = 0.9, 0.5
WILLING = -0.7  # a mean log probability
SCRAP = 2.0  # seconds of speech, in which the fall-back would only find words by chance
# Repetition is the speaker's own if the text is so likely, and so few of its words take no time.
CONFIDENT, TIMELESS_SHARE = -0.5, 0.15
NEIGHBOURS = (-1, 1, -2, 2, -3, 3)  # whose language an unsure window takes, in this order


@dataclass(frozen=True)
class Heard:
    window: Window
    segments: list[Segment]
    attempt: Attempt
    holes: list[Span]  # speech that the segments lack
    is_cut: bool = False  # by the caller's own limit, so nothing was heard again

    @property
    def text(self) -> str:
        return joined_text(segment.text for segment in self.segments)


class Hearing:
    def __init__(
        self, model: AudioPrompts, job: Transcribe, windows: list[Window], options: AudioOptions
    ) -> None:
        """`job` has the options and no sound."""
        self.model = model
        self.job = job
        self.windows = windows
        self.options = options
        self._detected: dict[int, Attempt] = {}  # only a memo: no result depends on which window ends first

    def hear(self, number: int) -> Asking[Heard]:
        window = self.windows[number]
        self._detected[number] = attempt = yield from self._attempt(window, self.job)
        if not _is_sure(attempt, window) and (language := (yield from self._language_near(number))):
            attempt = yield from self._in_language(attempt, window, language)
        return (yield from self._settle(window, attempt, depth=0))

    def _attempt(self, window: Window, job: Transcribe, **sampling: Any) -> Asking[Attempt]:
        if job.vocabulary and not job.language and self.model.times_words:
            # Earlier text would pull the language towards its own. The window is still encoded only once.
            probe = yield from self._attempt(window, replace(job, vocabulary=""), max_new_tokens=1)
            attempt = yield from self._attempt(window, replace(job, language=probe.language), **sampling)
            return replace(attempt, language_probability=probe.language_probability)
        sampled = replace(job.sampling, **sampling)
        heard = (Message("user", (window.audio(),)),)
        (result,) = yield [replace(job, messages=heard, sampling=sampled, speech_until=speech_until(window))]
        result = self._unless_reluctant(result) if isinstance(result, Transcription) else result
        language, text = self.model.read_transcript(result.text)
        if isinstance(result, Transcription):
            language = result.language
        elif job.language:
            language = language_code(job.language, self.model.language_names)
        chance = result.language_probability if isinstance(result, Transcription) else 1.0
        attempt = Attempt(result, text.strip(), language, sampled.temperature or 0, chance)
        return replace(attempt, really_repeats=attempt.loops and self._really_repeats(attempt, window))

    def _really_repeats(self, attempt: Attempt, window: Window) -> bool:
        """Tell a drill or a chorus from a loop, whose words have no sound of their own."""
        if not isinstance(attempt.result, Transcription) or attempt.result.finish_reason != "stop":
            return False
        words = [word for each in segments_of(attempt, window, self.model.text_of) for word in each.words]
        timeless = sum(word.end - word.start < 0.03 for word in words)
        return attempt.avg_logprob > CONFIDENT and timeless <= TIMELESS_SHARE * len(words)

    def _unless_reluctant(self, result: Transcription) -> Transcription:
        """Take back what the model was urged to write, unless it came easily: it may be another language."""
        if result.urged_at is None:
            return result
        own, urged = result.tokens[: result.urged_at], result.tokens[result.urged_at :]
        if result.finish_reason != "repetition" and avg_logprob(urged[2:]) > WILLING:  # after its two times
            return result
        text = self.model.text_of([token.id for token in own])
        return replace(result, tokens=own, text=text, finish_reason="stop", warnings=())

    def _in_language(self, attempt: Attempt, window: Window, language: str | None) -> Asking[Attempt]:
        if attempt.language == language or not attempt.language or not attempt.text:
            return attempt
        usual = yield from self._attempt(window, replace(self.job, language=language))
        is_clear = (
            attempt.language_probability >= CLEAR_LANGUAGE
            and attempt.avg_logprob > usual.avg_logprob + CLEAR_MARGIN
        )
        return attempt if is_clear and not attempt.is_doubtful else usual

    def _language_near(self, number: int) -> Asking[str | None]:
        """Take the language of the nearest sure window, or else that with the most evidence."""
        evidence: defaultdict[str | None, float] = defaultdict(float)
        for near in (number + step for step in (0, *NEIGHBOURS)):
            if not 0 <= near < len(self.windows) or self.job.language or not self._detected[number].language:
                continue
            window = self.windows[near]
            if near not in self._detected:
                short = {"max_new_tokens": 1} if self.model.times_words else {}
                self._detected[near] = yield from self._attempt(window, self.job, **short)
            if _is_sure(attempt := self._detected[near], window):
                return attempt.language
            evidence[attempt.language] += attempt.language_probability * seconds_of(window.spoken)
        return max(filter(None, evidence), key=evidence.__getitem__, default=None)

    def _settle(self, window: Window, attempt: Attempt, depth: int) -> Asking[Heard]:
        if self._is_cut(attempt.result):
            return Heard(window, segments_of(attempt, window, self.model.text_of), attempt, [], is_cut=True)
        if not depth and seconds_of(window.spoken) > SCRAP:
            attempt = yield from self._fall_back(window, attempt)
        is_noise = attempt.is_not_speech and window.speech is not None
        segments = [] if is_noise else segments_of(attempt, window, self.model.text_of)
        segments = _before_the_loop(segments) if attempt.loops else segments
        holes = holes_in(segments, attempt, window)
        stretches = stretches_around(holes, window) if depth < DEEPEST and not is_noise else []
        again = yield [self._hear_again(window.part(each), attempt.language, depth + 1) for each in stretches]
        latest = attempt
        for heard in again:
            stretch = heard.window.bounds
            if _is_better(heard, inside(segments, stretch)):
                before, after = Span(-math.inf, stretch.start), Span(stretch.end, math.inf)
                segments = [*inside(segments, before), *heard.segments, *inside(segments, after)]
                latest = heard.attempt
        return Heard(window, segments, attempt, holes_in(segments, latest, window))

    def _is_cut(self, result: Generation) -> bool:
        """Tell whether the caller's own limit ended an answer. Only tokens show that a stop string did."""
        if result.finish_reason == "length":
            return bool(self.options.max_new_tokens)
        if not isinstance(result, Transcription):
            return bool(self.options.stop)
        return self.model.text_of([token.id for token in result.tokens]) != result.text

    def _hear_again(self, window: Window, language: str | None, depth: int) -> Asking[Heard]:
        """Hear a part alone. It names its own language, since a model often skips what is in another."""
        attempt = yield from self._attempt(window, self.job)
        if not _is_sure(attempt, window):
            attempt = yield from self._in_language(attempt, window, language)
        return (yield from self._settle(window, attempt, depth))

    def _fall_back(self, window: Window, first: Attempt) -> Asking[Attempt]:
        """Sample ever more freely until an answer passes. If none does, keep the likeliest, even a loop."""
        attempts, job = [first], replace(self.job, language=self.job.language or first.language)
        for temperature in (each for each in TEMPERATURES if each > first.temperature):
            if not attempts[-1].is_doubtful or attempts[-1].is_not_speech:
                break
            seed = (job.sampling.seed or 0) // 2 + len(attempts)
            attempts.append((yield from self._attempt(window, job, temperature=temperature, seed=seed)))
        best = max(attempts, key=lambda each: (not each.is_doubtful, each.avg_logprob))
        return replace(best, language_probability=first.language_probability)


def _is_sure(attempt: Attempt, window: Window) -> bool:
    is_long = seconds_of(window.spoken) >= ENOUGH_SPEECH
    return bool(attempt.language) and is_long and attempt.language_probability >= SURE_LANGUAGE


def _is_better(heard: Heard, segments: list[Segment]) -> bool:
    """Asked to transcribe a laugh alone, a model invents words. So only a sound answer replaces another."""
    is_sound = not any(segment.is_doubtful for segment in heard.segments)
    return is_sound and sum(len(each.words) for each in heard.segments) > sum(
        len(each.words) for each in segments
    )


def _before_the_loop(segments: list[Segment]) -> list[Segment]:
    """Keep the words up to where a run of them comes for the third time."""
    seen: Counter[tuple[str, ...]] = Counter()
    words = [word for segment in segments for word in segment.words]
    for at in range(len(words)):
        run = tuple(word.text for word in words[at : at + 4])
        seen[run] += 1
        if seen[run] == 3:
            return inside(segments, Span(-math.inf, words[at].start))
    return segments

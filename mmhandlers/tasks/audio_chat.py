"""audio-chat: an answer about a recording of any length, or its transcript."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mmhandlers.errors import InputError
from mmhandlers.media.listening import Listening
from mmhandlers.media.parts import Audio, Message, Messages, Text, parts_of, replace_parts
from mmhandlers.media.pauses import is_silence
from mmhandlers.payload.options import Count, GenerationOptions, NonNegative, Positive, Words
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.processing.jobs import Generate, Generation
from mmhandlers.tasks.base import Outcome, Task, in_band, sampling_from, with_system
from mmhandlers.tasks.progress import Joining

PROMPT = "Analyze this music audio."
MAX_NEW_TOKENS = 384
TEMPERATURE = 0.1


class NoAudio(InputError):
    """Existing clients get this one error in the reply, not as a status."""


class AudioOptions(GenerationOptions):
    start: NonNegative = 0
    end: Positive | None = None
    track: Count | None = None
    channel: Count | None = None
    segments: bool = False
    language: Words | None = None


class AudioTask(Task):
    name = "audio-chat"
    model_kind = "audio"
    default_model = "Qwen/Qwen2-Audio-7B-Instruct"
    options = AudioOptions
    prefers_float16 = True
    dialect = Dialect(bare="audio", preferred=("prompt", "audio_base64"))

    def _listening(self, item: Item[AudioOptions]) -> Listening:
        options = item.options
        if options.end is not None and options.start >= options.end:
            raise InputError("it should come before 'end'.", field="start")
        return Listening(options.start, options.end or math.inf, options.track, options.channel)

    def prepare(self, item: Item[AudioOptions]) -> Iterable[Generate]:
        options, messages = item.options, item.messages
        recordings = parts_of(messages, Audio)
        if not recordings and (item.form != "messages" or self.model.only_transcribes):
            raise NoAudio("audio_base64 is required")
        if self.model.only_transcribes:
            return self._transcribe(recordings, options)
        if options.language:
            raise InputError("only Whisper takes it. Name the language in the prompt.", field="language")
        if item.form != "messages":
            messages = (Message("user", (*recordings, Text((item.text or PROMPT).strip()))),)
        uses_template = item.form == "messages" or bool(options.system)
        sampling = sampling_from(options, MAX_NEW_TOKENS, TEMPERATURE)
        return self._fitted(Generate(with_system(messages, options.system), sampling, uses_template), options)

    def _transcribe(self, recordings: list[Audio], options: AudioOptions) -> list[Generate]:
        sampling = replace(sampling_from(options, self.model.context, temperature=0), stop_loops=True)
        if sampling.schema:
            raise InputError("Whisper only transcribes, and cannot follow a schema.", field="response_format")
        windows = (window for audio in recordings for window in self.model.windows(audio))
        windows = (window for window in windows if not is_silence(window.samples, window.rate))
        return [
            Generate((Message("user", (window,)),), sampling, language=options.language) for window in windows
        ]

    def _fitted(self, job: Generate, options: AudioOptions) -> list[Generate]:
        """One prompt for the whole recording if the context holds it; else one for each window."""
        recordings = parts_of(job.messages, Audio)
        if options.segments and len(recordings) != 1:
            raise InputError("it needs a request with exactly one recording.", field="segments")
        if not options.segments:
            if len(recordings) != 1 or self.model.holds(job):
                return [job]
            if job.sampling.schema and recordings[0].seconds > self.model.window_seconds:
                raise InputError(
                    "The recording does not fit the model's context, so it cannot get one JSON answer. "
                    "Choose a stretch with 'start' and 'end', or set 'segments': true."
                )
        return [
            replace(job, messages=_hearing(job.messages, window))
            for window in self.model.windows(recordings[0])
        ]

    def finish(self, item: Item[AudioOptions], results: Sequence[Generation]) -> dict[str, Any]:
        options, transcribes = item.options, self.model.only_transcribes
        joining = self._joining(item)
        texts = [joining.tidy(result.text) for result in results]
        reply: dict[str, Any] = {"generated_text": joining.join(texts)}
        if item.form.startswith("bare"):
            reply["text"] = reply["generated_text"]
        if options.segments or len(results) > 1:
            reply["segments"] = [
                {**result.given["audio"][0], "text": text, "finish_reason": result.finish_reason}
                for result, text in zip(results, texts, strict=True)
            ]
        if transcribes:
            reply["warnings"] = _not_transcribed(item, results)
        elif len(results) > 1 and not options.segments:
            reply["warnings"] = [
                "The recording does not fit the model's context, so each window was answered alone."
            ]
        return reply

    def _joining(self, item: Item[AudioOptions]) -> Joining:
        return Joining(str.strip, " " if self.model.only_transcribes else "\n\n", skips_empty=True)

    def reply(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        if not request.is_batch and isinstance(outcomes[0], NoAudio):
            return in_band(outcomes[0])
        return super().reply(request, outcomes)


def _not_transcribed(item: Item[AudioOptions], results: Sequence[Generation]) -> list[str]:
    warnings = []
    if item.options.system or parts_of(item.messages, Text):
        warnings.append("Whisper only transcribes: the text of the request was not used.")
    sent = sum(audio.seconds for audio in parts_of(item.messages, Audio))
    heard = sum(clip["end"] - clip["start"] for result in results for clip in result.given["audio"])
    if sent - heard > 0.5 or not results:
        warnings.append(
            f"{sent - heard:.0f} s of silence were not given to Whisper, which invents words for it."
        )
    return warnings


def _hearing(messages: Messages, window: Audio) -> Messages:
    return replace_parts(messages, lambda part: (window if isinstance(part, Audio) else part,))

"""audio-chat: an answer about a recording, or its transcript."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mmhandlers.errors import InputError
from mmhandlers.media.parts import Audio, Message, Messages, Text, parts_of, replace_parts
from mmhandlers.models.jobs import Generate, Generation
from mmhandlers.payload.options import GenerationOptions
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.tasks.base import Outcome, Task, in_band, sampling_from

PROMPT = "Analyze this music audio."
MAX_NEW_TOKENS = 384
TEMPERATURE = 0.1


class NoAudio(InputError):
    """Existing clients get this one error in the reply, not as a status."""


class AudioTask(Task):
    name = "audio-chat"
    model_kind = "audio"
    default_model = "Qwen/Qwen2-Audio-7B-Instruct"
    prefers_float16 = True
    dialect = Dialect(bare="audio", preferred=("prompt", "audio_base64"))

    def prepare(self, item: Item[GenerationOptions]) -> Iterable[Generate]:
        recordings = parts_of(item.messages, Audio)
        if not recordings and (item.form != "messages" or self.model.only_transcribes):
            raise NoAudio("audio_base64 is required")
        if self.model.only_transcribes:
            sampling = sampling_from(item.options, self.model.context, temperature=0)
            windows = (window for audio in recordings for window in self.model.windows(audio))
            return [Generate((Message("user", (window,)),), sampling) for window in windows]
        messages = item.messages
        if item.form != "messages":
            messages = (Message("user", (*recordings, Text((item.text or PROMPT).strip()))),)
        job = Generate(
            messages, sampling_from(item.options, MAX_NEW_TOKENS, TEMPERATURE), item.form == "messages"
        )
        if len(recordings) != 1 or self.model.fits(messages, job.sampling.max_new_tokens):
            return [job]
        return [
            replace(job, messages=_hearing(messages, window)) for window in self.model.windows(recordings[0])
        ]

    def finish(self, item: Item[GenerationOptions], results: Sequence[Generation]) -> dict[str, Any]:
        texts = [result.text.strip() for result in results]
        text = (" " if self.model.only_transcribes else "\n\n").join(text for text in texts if text)
        reply: dict[str, Any] = {"generated_text": text}
        if item.form.startswith("bare"):
            reply["text"] = text
        if len(results) > 1:
            reply["segments"] = [
                {**result.given["audio"][0], "text": said}
                for result, said in zip(results, texts, strict=True)
            ]
        if self.model.only_transcribes and parts_of(item.messages, Text):
            reply["warnings"] = ["Whisper only transcribes: the text of the request was not used."]
        elif len(results) > 1 and not self.model.only_transcribes:
            reply["warnings"] = [
                "The recording does not fit the model's context, so each window was answered alone."
            ]
        return reply

    def reply(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        if not request.is_batch and isinstance(outcomes[0], NoAudio):
            return in_band(outcomes[0])
        return super().reply(request, outcomes)


def _hearing(messages: Messages, window: Audio) -> Messages:
    return replace_parts(messages, lambda part: (window if isinstance(part, Audio) else part,))

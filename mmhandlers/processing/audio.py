"""Audio models: Qwen2-Audio, which answers about a recording, and Whisper, which transcribes it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.errors import InputError, LimitError, StartupError
from mmhandlers.media.loading import Intake
from mmhandlers.media.parts import Audio, Message, Messages, Part, Text, parts_of, replace_parts
from mmhandlers.media.pauses import cut_at_pauses
from mmhandlers.processing.builder import ANSWER_SHARE, Inputs, Model, Prompt
from mmhandlers.processing.chat import ChatWriter
from mmhandlers.processing.jobs import Generate, Job, Sampling

QWEN_TOKENS_PER_SECOND = 25
QWEN_TOKENS_PER_CLIP = 16  # at most, for its label and the tokens that open and close it
QWEN_SHORTEST_SECONDS = 0.07  # the network fails on a clip of fewer than two tokens
WHISPER_OPENING_TOKENS = 4  # start, language, task, no timestamps


class AudioModel(Model):
    only_transcribes = False

    def __init__(self, checkpoint: Checkpoint, auto_class: Any) -> None:
        self.processor = checkpoint.processor()
        super().__init__(checkpoint.network(auto_class), self.processor.tokenizer, checkpoint.files.source)
        self.intake = Intake(("audio",), self.processor.feature_extractor.sampling_rate)
        self.window_seconds: float = self.processor.feature_extractor.chunk_length

    def windows(self, audio: Audio) -> list[Audio]:
        """The recording in pieces that the model hears whole: its processor drops what is longer."""
        ranges = cut_at_pauses(audio.samples, audio.rate, self.window_seconds)
        return [audio.between(start, end) for start, end in ranges]

    def warm_up_jobs(self) -> list[Job]:
        rate = self.intake.sample_rate
        silence = Audio(np.zeros(rate, np.float32), rate, "audio")
        return [Generate((Message("user", (silence,)),), Sampling(max_new_tokens=2, temperature=0))]


class QwenAudio(AudioModel):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, transformers.AutoModelForSeq2SeqLM)
        self.chat = ChatWriter(self.processor, self.source)

    def fits(self, job: Generate) -> bool:
        """Whether one prompt can hold the whole conversation and its answer."""
        clips = [clip for audio in parts_of(job.messages, Audio) for clip in self.windows(audio)]
        framing = QWEN_TOKENS_PER_CLIP * (len(clips) + len(job.messages) + 2)
        answer = min(job.sampling.max_new_tokens, self.context // ANSWER_SHARE)
        return _audio_tokens(clips) + self._text_tokens(job) + framing + answer <= self.context

    def _text_tokens(self, job: Job) -> int:
        return self.measure_text("".join(part.text for part in parts_of(job.messages, Text)), job)

    def encode(self, job: Job) -> Prompt:
        messages = replace_parts(job.messages, self._split)
        clips = parts_of(messages, Audio)
        if (
            _audio_tokens(clips) + self._text_tokens(job) > self.context
        ):  # known before the spectra are computed
            raise LimitError(
                f"The audio and text are more than the {self.context // QWEN_TOKENS_PER_SECOND} s that the "
                "context holds. Send fewer recordings in one conversation."
            )
        shortest = math.ceil(QWEN_SHORTEST_SECONDS * self.intake.sample_rate)
        samples = [np.pad(clip.samples, (0, max(0, shortest - len(clip.samples)))) for clip in clips]
        prompt = self._prompt(messages, samples, not isinstance(job, Generate) or job.use_template)
        return self.complete(replace(prompt, given=_heard(clips)), job)

    def _prompt(self, messages: Messages, samples: list[np.ndarray], uses_template: bool) -> Prompt:
        text = self.chat.write(messages) if uses_template else self._base_form(messages)
        audio = {"audio": samples, "sampling_rate": self.intake.sample_rate} if samples else {}
        return Prompt(dict(self.processor(text=[text], return_tensors="pt", **audio)))

    def _split(self, part: Part) -> tuple[Part, ...]:
        return tuple(self.windows(part)) if isinstance(part, Audio) else (part,)

    def _base_form(self, messages: Messages) -> str:
        clip = f"{self.processor.audio_bos_token}{self.processor.audio_token}{self.processor.audio_eos_token}"
        parts = (part for message in messages for part in message.parts)
        return "".join(
            f"{self.chat.control.hide(part.text) if isinstance(part, Text) else clip}\n" for part in parts
        )


class Whisper(AudioModel):
    only_transcribes = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, transformers.AutoModelForSpeechSeq2Seq)
        self.context = self.network.config.max_target_positions - WHISPER_OPENING_TOKENS
        self.defaults.max_length = self.network.config.max_target_positions

    def encode(self, job: Job) -> Prompt:
        clips = parts_of(job.messages, Audio)
        if len(clips) != 1 or clips[0].seconds > self.window_seconds:
            raise InputError(f"Whisper takes one recording of at most {self.window_seconds} s in each job.")
        inputs = self.processor.feature_extractor(
            clips[0].samples, sampling_rate=clips[0].rate, return_attention_mask=True, return_tensors="pt"
        )
        spoken = (
            {"language": self._language(job.language)} if isinstance(job, Generate) and job.language else {}
        )
        return self.complete(Prompt({**inputs, **spoken}, given=_heard(clips)), job)

    def _language(self, name: str) -> str | None:
        code = TO_LANGUAGE_CODE.get(name.lower(), name.lower().partition("-")[0])
        known = getattr(self.defaults, "lang_to_id", None)
        if f"<|{code}|>" not in (known or ["<|en|>"]):
            raise InputError(
                "this model does not know it. Give a code such as 'en', or leave it out.", field="language"
            )
        return code if known else None  # an English-only model takes no language token

    def generate(self, inputs: Inputs, **controls: Any) -> None:
        # One pass: Whisper's own seeking and retrying would start the controls over.
        controls |= {"force_unique_generate_call": True, "return_timestamps": False, "temperature": 0.0}
        del controls["max_new_tokens"]  # the rows stop themselves, and a second limit is a warning each time
        if getattr(self.defaults, "is_multilingual", False):
            controls["task"] = "transcribe"
        super().generate(inputs, **controls)


def load_audio_model(checkpoint: Checkpoint) -> AudioModel:
    model_type = checkpoint.config().model_type
    if model_type == "whisper":
        return Whisper(checkpoint)
    if model_type == "qwen2_audio":
        return QwenAudio(checkpoint)
    raise StartupError(
        f"{checkpoint.files.source} is a '{model_type}' model, but this task needs Qwen2-Audio or Whisper. "
        "Check TASK."
    )


def _audio_tokens(clips: list[Audio]) -> int:
    return sum(math.ceil(clip.seconds * QWEN_TOKENS_PER_SECOND) for clip in clips)


def _heard(clips: list[Audio]) -> dict[str, list[Any]]:
    return {"audio": [{"start": round(clip.start, 3), "end": round(clip.end, 3)} for clip in clips]}

"""Whisper, which transcribes one window of sound at a time."""

from typing import Any

import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.errors import InputError
from mmhandlers.media.parts import Audio, parts_of
from mmhandlers.models.family import Family, ModelKind
from mmhandlers.network.model import Model
from mmhandlers.processing.audio import AudioPrompts, heard
from mmhandlers.processing.builder import Inputs, Prompt
from mmhandlers.processing.jobs import Generate, Job

OPENING_TOKENS = 4  # start, language, task, no timestamps


class Whisper(Family):
    name = "Whisper"
    model_types = ("whisper",)
    kinds = ("audio",)
    task = "audio-chat"
    auto_class = transformers.AutoModelForSpeechSeq2Seq
    has_chat_template = False

    def load(self, checkpoint: Checkpoint, kind: ModelKind) -> Model:
        builder, network = _Prompts(checkpoint, self), checkpoint.network(self.auto_class)
        network.generation_config.max_length = network.config.max_target_positions
        return _Transcriber(builder, network, self)


class _Prompts(AudioPrompts):
    only_transcribes = True

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        super().__init__(checkpoint, family)
        self.context = self.config.max_target_positions - OPENING_TOKENS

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
        return self.complete(Prompt({**inputs, **spoken}, given=heard(clips)), job)

    def _language(self, name: str) -> str | None:
        code = TO_LANGUAGE_CODE.get(name.lower(), name.lower().partition("-")[0])
        known = getattr(self.defaults, "lang_to_id", None)
        if f"<|{code}|>" not in (known or ["<|en|>"]):
            raise InputError(
                "this model does not know it. Give a code such as 'en', or leave it out.", field="language"
            )
        return code if known else None  # an English-only model takes no language token


class _Transcriber(Model):
    def generate(self, inputs: Inputs, **controls: Any) -> None:
        # One pass: Whisper's own seeking and retrying would start the controls over.
        controls |= {"force_unique_generate_call": True, "return_timestamps": False, "temperature": 0.0}
        del controls["max_new_tokens"]  # the rows stop themselves, and a second limit is a warning each time
        if getattr(self.network.generation_config, "is_multilingual", False):
            controls["task"] = "transcribe"
        super().generate(inputs, **controls)

"""Voxtral, which transcribes a window of sound, and answers about whole recordings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
import transformers

from mmhandlers.checkpoint.files import TEKKEN_FILE
from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.checkpoint.strictness import loading
from mmhandlers.errors import InputError, StartupError
from mmhandlers.media.parts import Audio, Messages, Part, Text, parts_of
from mmhandlers.models.family import Family, ModelKind
from mmhandlers.network.decoder import Decoder
from mmhandlers.network.model import Model
from mmhandlers.processing.audio import AudioChatPrompts, heard
from mmhandlers.processing.builder import Inputs, Prompt
from mmhandlers.processing.control_tokens import ControlTokens
from mmhandlers.processing.jobs import Job, Transcribe
from mmhandlers.processing.positions import Piece
from mmhandlers.processing.spoken import language_code, only_clip

TURNS = {"system": "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "user": "[INST]{}[/INST]", "assistant": "{}</s>"}
LANGUAGES = {"ar": "Arabic", "de": "German", "en": "English", "es": "Spanish", "fr": "French"}
LANGUAGES |= {"hi": "Hindi", "it": "Italian", "nl": "Dutch", "pt": "Portuguese"}
WINDOW_TOKENS = 375  # for 30 s; less sound is padded to that
TRAINED_CONTEXT = 32_768  # config.json gives that of the text model it began as


@dataclass(frozen=True)
class _Processor:
    tokenizer: Any
    feature_extractor: Any


class Voxtral(Family):
    name = "Voxtral"
    model_types = ("voxtral",)
    kinds = ("audio",)
    task = "audio-chat"
    auto_class = transformers.AutoModelForSeq2SeqLM
    float16 = "untried"
    has_chat_template = False
    tokens_per_second = 12.5
    has_fast_path = True
    backbones = ("llama",)

    def processor(self, checkpoint: Checkpoint) -> _Processor:
        """Load the parts of transformers' processor, which as a whole needs mistral-common.

        That package holds numpy back, and its tokenizer serves neither schemas nor drafts.
        """
        return _Processor(_tokenizer(checkpoint), checkpoint.processor(transformers.WhisperFeatureExtractor))

    def load(self, checkpoint: Checkpoint, kind: ModelKind) -> Model:
        return Model(_Prompts(checkpoint, self), checkpoint.network(self.auto_class), self)

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        for spectrum in inputs["input_features"].split(1) if "input_features" in inputs else ():
            yield {"input_features": spectrum}, WINDOW_TOKENS

    def encode_media(self, inputs: Inputs, counts: Sequence[int], decoder: Decoder) -> torch.Tensor:
        """Run the tower alone: `forward` waits for the GPU to count the placeholders."""
        return decoder.base.get_audio_features(**decoder.place(inputs), return_dict=True).pooler_output


def _tokenizer(checkpoint: Checkpoint) -> Any:
    files = checkpoint.files.processor_files()
    if tekken := files.path(TEKKEN_FILE):
        with loading(f"{TEKKEN_FILE} of {files.source}"):
            from transformers.integrations.mistral.tokenizer import MistralConverter

            core = MistralConverter(str(tekken)).converted()
            return transformers.TokenizersBackend(tokenizer_object=core, eos_token="</s>", pad_token="<pad>")
    if not files.path("tokenizer.json"):
        raise StartupError(f"{files.source} has no tokenizer: copy {TEKKEN_FILE} from the original model.")
    return checkpoint.processor(transformers.TokenizersBackend)


class _Prompts(AudioChatPrompts):
    transcribes = True
    language_names = LANGUAGES

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        super().__init__(checkpoint, family)
        self.context = min(self.context, TRAINED_CONTEXT)
        self.control = ControlTokens(self.tokenizer)

    def encode(self, job: Job) -> Prompt:
        if not isinstance(job, Transcribe):
            return super().encode(job)
        clip = only_clip(job, self.window_seconds)
        language = f"lang:{language_code(job.language, LANGUAGES)}" if job.language else ""
        prompt = self._of(f"{self._turn('user', [clip])}{language}[TRANSCRIBE]", [clip.samples])
        return self.complete(replace(prompt, given=heard([clip])), job)

    def _split(self, part: Part) -> tuple[Part, ...]:
        return (part,)  # it was trained on whole recordings, whose spectrum is cut every 30 s

    def _audio_tokens(self, clips: list[Audio]) -> int:
        return WINDOW_TOKENS * sum(self._window_count(clip.samples) for clip in clips)

    def _window_count(self, samples: np.ndarray) -> int:
        return max(1, math.ceil(len(samples) / self.processor.feature_extractor.n_samples))

    def _prompt(self, messages: Messages, samples: list[np.ndarray], uses_template: bool) -> Prompt:
        _check_turns(messages)
        turns: list[tuple[str, list[Part]]] = []
        for message in messages:
            if not turns or turns[-1][0] != message.role or message.role == "system":
                turns.append((message.role, []))
            turns[-1][1].extend(message.parts)
        return self._of("".join(self._turn(role, parts) for role, parts in turns), samples)

    def _turn(self, role: str, parts: list[Part]) -> str:
        body = ""
        for is_text, run in groupby(parts, lambda part: isinstance(part, Text)):
            alike: list[Any] = list(run)
            if is_text:
                body += self.control.hide("\n\n".join(part.text for part in alike if part.text))
            else:
                body += "".join("[BEGIN_AUDIO]" + "[AUDIO]" * self._audio_tokens([clip]) for clip in alike)
        return TURNS[role].format(body.rstrip(" ") if role == "assistant" else body)

    def _of(self, text: str, samples: list[np.ndarray]) -> Prompt:
        ids = torch.tensor([self.tokenizer.encode(f"<s>{text}", add_special_tokens=False, verbose=False)])
        sound = {"input_features": torch.cat([self._spectra(each) for each in samples])} if samples else {}
        return Prompt({"input_ids": ids, "attention_mask": torch.ones_like(ids), **sound})

    def _spectra(self, samples: np.ndarray) -> torch.Tensor:
        """Compute [windows, bins, frames]. The whole recording sets their floor."""
        extractor, windows = self.processor.feature_extractor, self._window_count(samples)
        whole = extractor(
            samples,
            sampling_rate=extractor.sampling_rate,
            max_length=windows * extractor.n_samples,
            return_tensors="pt",
        )
        return whole["input_features"][0].unflatten(1, (windows, -1)).transpose(0, 1)


def _check_turns(messages: Messages) -> None:
    """Refuse what Mistral's own encoder refuses, as the model never saw it."""
    roles = [message.role for message in messages]
    if any(parts_of((message,), Audio) for message in messages if message.role != "user"):
        raise InputError("this model reads audio parts only in a user turn.", field="messages")
    if "system" in roles and parts_of(messages, Audio):
        raise InputError("Voxtral takes no system prompt with audio. Move its text into the user's turn.")
    if roles[-1:] != ["user"] or not TURNS.keys() >= set(roles):
        raise InputError(
            "this model takes system, user and assistant turns, and the last must be a user's.",
            field="messages",
        )

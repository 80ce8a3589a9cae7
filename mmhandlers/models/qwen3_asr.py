"""Qwen3-ASR, which names the language of one window of sound and transcribes it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch.nn.functional import gelu
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME as LANGUAGES

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.errors import StartupError
from mmhandlers.models.family import Family, ModelKind
from mmhandlers.network.decoder import Decoder
from mmhandlers.network.model import Model
from mmhandlers.processing.audio import AudioPrompts, heard
from mmhandlers.processing.builder import Inputs, Prompt
from mmhandlers.processing.control_tokens import ControlTokens
from mmhandlers.processing.jobs import Generate, Job, Transcribe
from mmhandlers.processing.positions import Piece
from mmhandlers.processing.spoken import language_code, only_clip

PROMPT = (
    "<|im_start|>system\n{vocabulary}<|im_end|>\n"
    "<|im_start|>user\n<|audio_start|><|audio_pad|><|audio_end|><|im_end|>\n<|im_start|>assistant\n"
)
WORDS_FOLLOW = "<asr_text>"  # an added token that is not special, so decoding keeps it
OPENINGS = {f"language {name}": code for code, name in LANGUAGES.items()}
FRAMES_PER_TOKEN = 8  # three convolutions, each of stride 2
ROWS_AT_ONCE = 32  # the first convolution makes 1.5 million values of each


class Qwen3Asr(Family):
    name = "Qwen3-ASR"
    model_types = ("qwen3_asr",)
    kinds = ("audio",)
    task = "audio-chat"
    auto_class = transformers.AutoModelForSeq2SeqLM
    float16 = "untried"
    has_chat_template = False  # the repos' templates drop a user's text, and only some take a language
    tokens_per_second = 13
    has_fast_path = True
    backbones = ("qwen3",)

    def processor(self, checkpoint: Checkpoint) -> Any:
        base = checkpoint.files.base()
        config = base.json("config.json")
        if "thinker_config" in config or "Qwen3ASRForTokenClassification" in (
            config.get("architectures") or ()
        ):
            raise StartupError(
                f"{base.source} is a forced aligner, or is laid out for the package qwen-asr. Use a "
                "transcriber whose name ends in -hf, such as Qwen/Qwen3-ASR-1.7B-hf."
            )
        return checkpoint.processor()

    def load(self, checkpoint: Checkpoint, kind: ModelKind) -> Model:
        return Model(_Prompts(checkpoint, self), checkpoint.network(self.auto_class), self)

    def split_media(self, inputs: Inputs, base: Any) -> Iterator[Piece]:
        """Cut a clip into the spans that the tower attends within, each as rows of one second."""
        frames = 2 * base.audio_tower.n_window
        rows = base.audio_tower.n_window_infer // frames
        spectra = inputs["input_features"][0].unflatten(1, (-1, frames)).transpose(0, 1)
        masks = inputs["input_features_mask"].view(-1, frames)
        for spectrum, mask in zip(spectra.split(rows), masks.split(rows), strict=True):
            tokens = int(mask[:, ::FRAMES_PER_TOKEN].sum())
            yield {"input_features": spectrum, "input_features_mask": mask}, tokens

    def encode_media(self, inputs: Inputs, counts: Sequence[int], decoder: Decoder) -> torch.Tensor:
        """Run the tower's parts on spans of any clips. Its `forward` reads from the GPU in every layer."""
        tower = decoder.base.audio_tower
        unpadded = inputs["input_features_mask"][:, ::FRAMES_PER_TOKEN].flatten().nonzero()[:, 0]
        spectra, unpadded = decoder.place({"spectra": inputs["input_features"], "places": unpadded}).values()
        hidden = torch.cat([_convolve(tower, rows) for rows in spectra.split(ROWS_AT_ONCE)])
        hidden = hidden.flatten(0, 1).index_select(0, unpadded)
        bounds = torch.tensor([0, *accumulate(counts)])  # they stay on the host, where each layer reads them
        for layer in tower.layers:
            (hidden,) = layer(hidden, bounds)
        return decoder.base.multi_modal_projector(tower.ln_post(hidden))


def _convolve(tower: Any, spectra: torch.Tensor) -> torch.Tensor:
    """Turn [rows, bins, frames] into [rows, tokens, width]. Positions start again in each row."""
    maps = spectra[:, None]
    for convolution in (tower.conv2d1, tower.conv2d2, tower.conv2d3):
        maps = gelu(convolution(maps))
    tokens = tower.conv_out(maps.flatten(1, 2).transpose(1, 2))
    return tokens + tower.positional_embedding(tokens.shape[1]).to(tokens.dtype)


class _Prompts(AudioPrompts):
    transcribes = only_transcribes = takes_vocabulary = True
    answers_text = False
    language_names = LANGUAGES

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        super().__init__(checkpoint, family)
        self.control = ControlTokens(self.tokenizer, [WORDS_FOLLOW])

    def encode(self, job: Job) -> Prompt:
        clip = only_clip(job, self.window_seconds)
        vocabulary = job.vocabulary if isinstance(job, Transcribe) else ""
        self.measure_text(vocabulary, job)
        text = PROMPT.format(vocabulary=self.control.hide(vocabulary))
        if isinstance(job, Generate) and job.language:  # the answer's own opening, written for it
            text += f"language {LANGUAGES[language_code(job.language, LANGUAGES)]}{WORDS_FOLLOW}"
        inputs = self.processor(
            text=[text], audio=[clip.samples], sampling_rate=clip.rate, return_tensors="pt"
        )
        return self.complete(Prompt(dict(inputs), given=heard([clip])), job)

    def read_transcript(self, answer: str) -> tuple[str | None, str]:
        opening, mark, words = (part.strip() for part in answer.partition(WORDS_FOLLOW))
        if mark or opening in OPENINGS:  # the second was cut off before its words
            return OPENINGS.get(opening), words  # "language None" is what it says of silence
        return None, opening  # the prompt held the language

"""Time Whisper here, in transformers and in faster-whisper, and score each one's words.

    python -m benchmarks.speech CLIPS [--long FOLDER] [--only ours ...]

Both folders hold sound files, each with its transcript in a .txt. The clip nearest to 11 s is timed alone.
The contenders run one after another, each in a new process. faster-whisper is used if it is installed.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

from benchmarks.recordings import RATE, Recording, Scorer, joined, recordings_in
from benchmarks.speed.contenders import wait_for_full_speed
from mmhandlers import EndpointHandler

Transcribe = Callable[[np.ndarray], str]
BASELINE = "transformers"


def long_form(model: str, device: str) -> Transcribe:
    """transformers' sequential recipe, greedy and with no fall-back, which is its fastest."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    processor = transformers.AutoProcessor.from_pretrained(model)
    network = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(model, dtype=dtype).to(device)

    def transcribe(samples: np.ndarray) -> str:
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        inputs = processor(
            samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
        )
        tokens = network.generate(**inputs.to(device, dtype), return_timestamps=True)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    return transcribe


def faster_whisper(kind: str, model: str, device: str) -> Transcribe:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(model).convert(folder, force=True)
        transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer.save(f"{folder}/tokenizer.json")
        kind = kind if device == "cpu" else {"float32": "float16", "int8": "int8_float16"}[kind]
        network = WhisperModel(folder, device, compute_type=kind, cpu_threads=torch.get_num_threads())
    batched = partial(BatchedInferencePipeline(network).transcribe, batch_size=8, beam_size=1)
    return lambda samples: "".join(segment.text for segment in batched(samples)[0])


def ours(model: str, device: str, **settings: bool) -> Transcribe:
    handler = EndpointHandler(model, device=device, **settings)
    wait_for_full_speed(handler)

    def transcribe(samples: np.ndarray) -> str:
        # A little noise, or the cache would know the windows of the round before.
        samples = samples + np.random.default_rng().normal(0, 1e-7, len(samples)).astype(np.float32)
        return handler({"audio": samples, "sample_rate": RATE})["generated_text"]

    return transcribe


CONTENDERS = {
    BASELINE: long_form,
    "faster-whisper": partial(faster_whisper, "float32"),
    "ours": ours,
    "faster-whisper-int8": partial(faster_whisper, "int8"),
    "ours-int8": partial(ours, int8_arithmetic=True),
}


def measure(name: str, options: argparse.Namespace, recordings: list[Recording]) -> list[tuple[float, str]]:
    transformers.logging.set_verbosity_error()
    transcribe, results = CONTENDERS[name](options.model, options.device), []
    transcribe(recordings[0].samples)
    for number, recording in enumerate(recordings):
        seconds = []
        for _ in range(options.rounds if number < 2 else 1):
            began = time.perf_counter()
            text = transcribe(recording.samples)
            seconds.append(time.perf_counter() - began)
        results.append((median(seconds), text))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--long", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="for the clip and the first joining")
    parser.add_argument("--joinings", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    options = parser.parse_args()
    clips, scorer = recordings_in(options.clips), Scorer(options.model)
    recordings = [min(clips, key=lambda clip: abs(len(clip.samples) - 11 * RATE))]
    recordings += [joined(clips, 180, seed) for seed in range(options.joinings)]
    recordings += recordings_in(options.long) if options.long else []
    names = options.only or [
        name for name in CONTENDERS if "faster" not in name or find_spec("faster_whisper")
    ]
    results = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name, options, recordings).result()
    print(f"{options.model}, {torch.get_num_threads()} threads: seconds, speed, word error rate\n")
    print(f"| Recording | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for number, recording in enumerate(recordings):
        words, first = len(scorer.words(recording.text)), results[names[0]][number][0]
        cells = [
            f"{seconds:.2f} s, {first / seconds:.2f}x, {scorer.errors(text, recording.text) / words:.1%}"
            for seconds, text in (results[name][number] for name in names)
        ]
        title = f"{recording.name}, {len(recording.samples) / RATE:.0f} s, {words} words"
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""Check a transcript against what is known of its recording: gaps, word times, faint speech, and memory.

    python -m benchmarks.speech_checks ALIGNED --music FILE [--memory]

ALIGNED holds clips of one sentence each, with a .txt and pocketsphinx's .json of word times.
"""

import argparse
import difflib
import io
import json
import re
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

from benchmarks.recordings import RATE, Recording, Scorer, joined, read, recordings_in
from mmhandlers import EndpointHandler


def word_starts(path: Path) -> list[tuple[str, float]]:
    words = json.loads(path.read_text())["w"]
    return [(re.sub(r"\(\d\)", "", word["t"]), word["b"]) for word in words if word["t"][0] != "<"]


def check_words(ask, clips: list[Recording], truths: list) -> None:
    errors = []
    for clip, truth in zip(clips, truths, strict=True):
        words = ask(clip.samples, timestamps="word")["words"]
        heard = [re.sub(r"\W", "", word["text"].lower()) for word in words]
        for one, other, size in difflib.SequenceMatcher(
            None, heard, [word for word, _ in truth]
        ).get_matching_blocks():
            errors += [abs(words[one + at]["start"] - truth[other + at][1]) for at in range(size)]
    near = np.mean(np.array(errors) <= 0.2)
    print(f"Word starts: median {np.median(errors):.3f} s of {len(errors)} words, {near:.0%} within 0.2 s")


def check_gaps(ask, clips: list[Recording], truths: list, music: np.ndarray, scorer: Scorer) -> None:
    random, pieces, sentences = np.random.default_rng(0), [], []
    while (start := sum(map(len, pieces)) / RATE) < 600:
        number, size = len(sentences) % len(clips), int(random.uniform(3, 15) * RATE)
        sentences.append(
            (start, start + len(clips[number].samples) / RATE, clips[number], truths[number][0][1])
        )
        gaps = (
            np.zeros(size),
            random.normal(0, 0.05, size),
            music[random.integers(len(music) - size) :][:size],
        )
        pieces += [clips[number].samples, gaps[len(sentences) % 3].astype(np.float32)]
    reply = ask(np.concatenate(pieces), timestamps="word")
    once, late, placed = 0, [], 0
    for start, end, clip, first in sentences:
        own = [word["text"] for word in reply["words"] if start <= (word["start"] + word["end"]) / 2 <= end]
        once += scorer.errors(" ".join(own), clip.text) <= len(scorer.words(clip.text)) / 2
        late.append(min(abs(segment["start"] - start - first) for segment in reply["segments"]))
        placed += len(own)
    print(
        f"Ten minutes with gaps: {once} of {len(sentences)} sentences once, "
        f"{len(reply['words']) - placed} words in the gaps, "
        f"segment starts off by {np.median(late):.2f} s in the median and {max(late):.2f} s at most"
    )


def check_faint(ask, clips: list[Recording], scorer: Scorer) -> None:
    whole = joined(clips, 25)
    spectrum, pitches = np.fft.rfft(whole.samples), np.fft.rfftfreq(len(whole.samples), 1 / RATE)
    forms = {
        "as it is": whole.samples,
        "40 dB fainter, in 16 bits": np.round(whole.samples / 100 * 2**15) / 2**15,
        "in a telephone's band": np.fft.irfft(spectrum * ((pitches > 300) & (pitches < 3400))),
    }
    for name, samples in forms.items():
        texts = (ask(samples.astype(np.float32), vad=vad)["generated_text"] for vad in (True, False))
        errors = [scorer.errors(text, whole.text) for text in texts]
        print(f"Speech {name}: {errors[0]} word errors with the detector, {errors[1]} without")


def check_memory(handler: EndpointHandler, clips: list[Recording]) -> None:
    process, peak = psutil.Process(), [0]

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], sum(each.memory_info().rss for each in [process, *process.children()]))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    for minutes in (12, 120):
        file = io.BytesIO()
        with soundfile.SoundFile(file, "w", RATE, 1, "PCM_16", format="FLAC") as sound:
            for seed in range(minutes):
                sound.write(joined(clips, 60, seed).samples[: 60 * RATE])
        data, began = file.getvalue(), time.perf_counter()
        del file, sound
        peak[0] = 0
        words = len(handler({"audio": data, "timestamps": "word"})["words"])
        print(
            f"{minutes} minutes: {words} words in {time.perf_counter() - began:.0f} s, with a peak of "
            f"{peak[0] / 1e6:,.0f} MB, workers and the file's {len(data) / 1e6:.0f} MB included"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("aligned", type=Path)
    parser.add_argument("--music", type=Path, required=True)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--memory", action="store_true", help="measure only that; it takes several minutes")
    options = parser.parse_args()
    clips, scorer = recordings_in(options.aligned), Scorer(options.model)
    truths = [word_starts(options.aligned / f"{clip.name}.json") for clip in clips]
    handler = EndpointHandler(options.model, request_timeout=3_600)

    def ask(samples: np.ndarray, **asked) -> dict:
        return handler({"audio": samples, "sample_rate": RATE, **asked})

    if options.memory:
        return check_memory(handler, clips)
    check_words(ask, clips, truths)
    check_gaps(ask, clips, truths, read(options.music), scorer)
    check_faint(ask, clips, scorer)


if __name__ == "__main__":
    main()

"""Recordings with a known transcript, and the word error rate against it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer

from mmhandlers.media.audio import decode_audio
from mmhandlers.media.budget import Budget
from mmhandlers.settings import Settings

RATE = 16_000
SOUND_SUFFIXES = (".flac", ".m4a", ".mp3", ".ogg", ".wav", ".webm")


class Recording(NamedTuple):
    name: str
    samples: np.ndarray
    text: str


def read(path: Path) -> np.ndarray:
    return np.array(decode_audio(path.read_bytes(), Budget(Settings()), RATE).samples)


def recordings_in(folder: Path) -> list[Recording]:
    """Read each sound file that has a .txt of the same name."""
    paths = (path for path in sorted(folder.iterdir()) if path.suffix in SOUND_SUFFIXES)
    return [
        Recording(path.stem, read(path), path.with_suffix(".txt").read_text())
        for path in paths
        if path.with_suffix(".txt").exists()
    ]


def joined(clips: list[Recording], seconds: float, seed: int = 0) -> Recording:
    """Shuffle the clips and join them 0.3 to 0.9 s apart, again and again until they last so long."""
    random, pieces, texts = np.random.default_rng(seed), [], []
    order: list[int] = []
    while sum(map(len, pieces)) < seconds * RATE:
        order = order or random.permutation(len(clips)).tolist()
        clip = clips[order.pop()]
        pieces += [clip.samples, np.zeros(int(random.uniform(0.3, 0.9) * RATE), np.float32)]
        texts.append(clip.text)
    return Recording(f"joined clips {seed + 1}", np.concatenate(pieces), " ".join(texts))


class Scorer:
    """Counts word errors after Whisper's own normalising of English."""

    def __init__(self, model: str) -> None:
        self._normalise = AutoTokenizer.from_pretrained(model).normalize

    def words(self, text: str) -> list[str]:
        return self._normalise(text).split()

    def errors(self, text: str, truth: str) -> int:
        heard = np.array(self.words(text))
        distances = places = np.arange(len(heard) + 1)
        for count, word in enumerate(self.words(truth), 1):
            row = np.array([count, *np.minimum(distances[1:] + 1, distances[:-1] + (heard != word))])
            distances = np.minimum.accumulate(row - places) + places
        return int(distances[-1])

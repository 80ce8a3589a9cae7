"""Damaged files give a result or one of our errors. FUZZ_RUNS sets how many are tried."""

import os
import random
import time
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media.audio import decode_audio
from mmhandlers.media.documents import open_document
from mmhandlers.media.sniff import detect_kind
from mmhandlers.media.video import open_video
from tests.media import files

RUNS = int(os.environ.get("FUZZ_RUNS", "400"))


def read_pages(data, budget):
    document = open_document(data, budget)
    assert {document.render(number).mode for number in document.numbers} == {"RGB"}


def read_audio(data, budget):
    samples = decode_audio(data, budget, 16_000).samples
    assert len(samples) and np.isfinite(samples).all()


def read_video(data, budget):
    video = open_video(data, budget)
    assert video.fps > 0 and video.duration > 0 and list(video.times) == sorted(video.times)
    assert [frame.size for frame in video.frames([0, len(video.times) - 1])] == [video.size] * 2


def originals():
    pictures = [files.encode(files.picture(), name) for name in files.IMAGE_FORMATS]
    pictures += [files.greys(3, name) for name in ("PDF", "TIFF", "PNG", "WEBP")]
    pictures += [files.encode(Image.linear_gradient("F").resize((16, 16)), "TIFF", compression="tiff_lzw")]
    sounds = [files.recording(*kind, files.tone(48_000, 0.3)) for kind in files.AUDIO_FORMATS]
    sounds += [files.sound(files.tone(8000), 8000, "OGG"), b"#!AMR\n" + (b"\x3c" + bytes(31)) * 20]
    videos = [files.clip(*kind) for kind in files.VIDEO_FORMATS] + [files.greys(3, "GIF")]
    groups = {read_pages: pictures, read_audio: sounds, read_video: videos}
    return [(read, data) for read, group in groups.items() for data in group]


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        start = chance.randrange(min(len(data), chance.choice([64, 512, len(data)])) + 1)
        patch = chance.choice([chance.randbytes(1), chance.randbytes(4), b"\xff" * 4, bytes(4), b"\x7f\xff"])
        replaced = chance.choice([len(patch)] * 7 + [0, 50, len(data)])
        data[start : start + replaced] = patch
    return bytes(data)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_mutated_files():
    corpus, outcomes = originals(), Counter()
    settings = files.budget(max_image_pixels=4_000_000, max_seconds=60, request_timeout=30).settings
    for seed in range(RUNS):
        read, original = corpus[seed % len(corpus)]
        data, began = mutate(original, random.Random(seed)), time.monotonic()
        for attempt in (read, lambda data, _: detect_kind(data)):
            try:
                attempt(data, files.Budget(settings))
                outcomes[attempt is read, "read"] += 1
            except (MediaError, LimitError) as error:
                assert str(error)[0].islower() and str(error).endswith("."), seed
                outcomes[attempt is read, "refused"] += 1
        assert time.monotonic() - began < 20, seed
    assert min(outcomes[True, "read"], outcomes[True, "refused"]) > RUNS / 20

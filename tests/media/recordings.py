"""Recordings with several voices, tracks and gaps."""

import functools
import io
from fractions import Fraction

import av
import numpy as np


@functools.cache
def voice(seed, seconds, rate=16_000):
    """Syllables of gliding overtones, with pauses between them. No two stretches are alike."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    beats = np.arange(0, seconds + 0.2, 0.2)
    pitch = np.interp(time, beats, random.uniform(100, 300, len(beats)))
    loudness = np.interp(time, beats, random.choice([0, 0, 0.1, 0.2], len(beats)))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    return (loudness * (np.sin(phase) + np.sin(2 * phase) / 2 + np.sin(5 * phase) / 4)).astype(np.float32)


def muxed(name, codec, *tracks, rate=16_000, prepare=None, film_from=None):
    """Each track maps times to samples. `film_from` adds a picture track that opens at that time."""
    file = io.BytesIO()
    with av.open(file, "w", format=name) as container:
        streams = [container.add_stream(codec, rate=rate, layout="mono") for _ in tracks]
        if prepare:
            prepare(streams)
        if film_from is not None:
            film = container.add_stream("libx264", rate=1, width=16, height=16)
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame.pts = film_from
            container.mux(film.encode(frame) + film.encode(None))
        for stream, pieces in zip(streams, tracks, strict=True):
            for start, samples in pieces.items():
                for at in range(0, len(samples), 1024):
                    frame = av.AudioFrame.from_ndarray(samples[None, at : at + 1024], "flt", "mono")
                    frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                    frame.pts = round(start * rate) + at
                    container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    return file.getvalue()

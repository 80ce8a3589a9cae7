"""Find where nobody is speaking, and cut a long recording there."""

import numpy as np

from mmhandlers.media.spool import page_out

SEARCH_SHARE = 1 / 3  # a cut falls in this last part of a full window
PAUSE_SECONDS = 0.3  # longer than the silence inside a word
SHORTEST_TAIL_SECONDS = 1.0
SYLLABLE_SECONDS = 0.1
QUIET = 0.01  # root mean square: 40 dB under full scale
STEADY = 1.5  # the loudest moment over the usual one; speech, however faint, varies far more


def cut_at_pauses(samples: np.ndarray, rate: int, window_seconds: float) -> list[tuple[int, int]]:
    """Consecutive (start, end) sample ranges that cover the recording, none longer than the window."""
    window = int(window_seconds * rate)
    ranges, start = [], 0
    while len(samples) - start > window:
        earliest = start + int(window * (1 - SEARCH_SHARE))
        latest = min(start + window, len(samples) - int(SHORTEST_TAIL_SECONDS * rate))
        end = earliest + _quietest_moment(samples[earliest:latest], int(PAUSE_SECONDS * rate))
        ranges.append((start, end))
        page_out(samples)
        start = end
    return [*ranges, (start, len(samples))]


def is_silence(samples: np.ndarray, rate: int) -> bool:
    """Whether there is nothing but a quiet, steady hiss."""
    moments = np.array_split(samples, max(1, int(len(samples) / rate / SYLLABLE_SECONDS)))
    loudness = np.array([moment.std() for moment in moments])
    return bool(loudness.max() < QUIET and loudness.max() <= STEADY * np.median(loudness))


def _quietest_moment(samples: np.ndarray, span: int) -> int:
    total = np.cumsum(np.square(samples, dtype=np.float64))
    energy = total[span:] - total[:-span]
    return len(energy) - 1 - int(np.argmin(energy[::-1])) + span // 2  # the latest of equally quiet ones

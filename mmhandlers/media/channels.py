"""Mix a recording's channels into one so that nothing cancels, and notice a speaker on each."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from mmhandlers.errors import MediaError

Block = tuple[int, np.ndarray]  # a rate, and float32 samples: (channels, count), or (count,) once mixed

BLOCK_SAMPLES = 1 << 16
MOMENTS_PER_SECOND = 10
MOST_COMPARED = 16  # channels; every pair is compared
# The power of two channels' sum, over the sum of their powers: 2 if equal, 1 if unrelated, 0 if opposite.
OPPOSED_BELOW, FREED_ABOVE = 0.4, 0.9
FADE_SECONDS = 0.005  # from one mix to the next, which would click otherwise
AUDIBLE = 1e-6  # power: 60 dB under full scale
APART = 10  # in power, between a channel that sounds and one that rests
OWN_MOMENTS, OWN_SHARE = 4, 0.1  # how much a channel must sound alone to count as a source of its own


class Mixer:
    """Averages the channels of one recording. One that opposes another is replaced by it, while it does."""

    def __init__(self, channel: int | None = None) -> None:
        self.channels = 0  # the most that the recording had
        self._channel = channel
        self._opposed = np.zeros((0, 0), bool)
        self._weights = np.zeros(0, np.float32)
        self._powers: dict[int, list[np.ndarray]] = {}  # (moments, channels), by the number of channels

    def mix(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for (rate, count), run in groupby(blocks, key=lambda block: (block[0], len(block[1]))):
            if self._channel and self._channel > count:
                raise MediaError(f"there is no channel {self._channel}. Choose 'channel' from 1 to {count}.")
            self.channels = max(self.channels, count)
            self._opposed = np.zeros((count, count), bool)
            self._weights = np.zeros(0, np.float32)
            moment = max(rate // MOMENTS_PER_SECOND, 1)
            for samples in _in_multiples((samples for _, samples in run), moment):
                with np.errstate(all="ignore"):  # samples that are not finite are refused later
                    mono = self._mono(samples, moment, rate)
                yield rate, mono

    def warnings(self) -> list[str]:
        own = max((_own_sources(np.concatenate(each)) for each in self._powers.values()), key=len, default=[])
        if len(own) < 2:
            return []
        return [
            f"has different sound on channels {', '.join(map(str, own[:-1]))} and {own[-1]}, such as a "
            "speaker on each. They were mixed, so voices that overlap may be lost. Hear one alone with "
            "'channel', or transcribe each with 'channels': 'separate'."
        ]

    def _mono(self, samples: np.ndarray, moment: int, rate: int) -> np.ndarray:
        if self._channel or len(samples) == 1:
            return np.ascontiguousarray(samples[(self._channel or 1) - 1])
        mono: np.ndarray = samples.mean(axis=0)
        if len(samples) > MOST_COMPARED:
            return mono
        products = _covariances(samples, moment)
        powers = np.einsum("mcc->mc", products).copy()
        self._powers.setdefault(len(samples), []).append(powers)
        kept = 1 + 2 * products / (powers[:, :, None] + powers[:, None, :])
        if not (self._opposed.any() or (kept < OPPOSED_BELOW).any()):
            self._weights = np.full(len(samples), 1 / len(samples), np.float32)
            return mono
        for number, (pairs, power) in enumerate(zip(kept, powers, strict=True)):
            # Digital silence gives NaN, and leaves the mix as it was.
            self._opposed = (pairs < OPPOSED_BELOW) | (self._opposed & ~(pairs > FREED_ABOVE))
            span = slice(number * moment, (number + 1) * moment)
            mono[span] = self._faded(_weights(self._opposed, power), samples[:, span], rate)
        return mono

    def _faded(self, weights: np.ndarray, samples: np.ndarray, rate: int) -> np.ndarray:
        mono: np.ndarray = weights @ samples
        if len(self._weights) and not np.array_equal(weights, self._weights):
            opening = samples[:, : int(FADE_SECONDS * rate)]
            fade = np.linspace(1, 0, opening.shape[1], dtype=np.float32)
            mono[: len(fade)] += (self._weights - weights) @ opening * fade
        self._weights = weights
        return mono


def _in_multiples(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Regroup samples into long runs of whole moments. Only the last may end within one."""
    held, count = [], 0
    for piece in pieces:
        held.append(piece)
        count += piece.shape[1]
        if count >= max(size, BLOCK_SAMPLES // len(piece)):
            joined, whole = _joined(held, count), count - count % size
            yield joined[:, :whole]
            held, count = [joined[:, whole:]], count - whole
    if count:
        yield _joined(held, count)


def _joined(pieces: list[np.ndarray], count: int) -> np.ndarray:
    """Each channel's samples side by side in memory, however the decoder laid them out."""
    return np.concatenate(pieces, axis=1, out=np.empty((len(pieces[0]), count), np.float32))


def _covariances(samples: np.ndarray, moment: int) -> np.ndarray:
    """(moments, channels, channels)."""
    if short := -samples.shape[1] % moment:
        samples = np.pad(samples, ((0, 0), (0, short)), "symmetric")
    moments = samples.reshape(len(samples), -1, moment)
    centred = moments - moments.mean(axis=2, keepdims=True)
    products: np.ndarray = np.einsum("amt,bmt->mab", centred, centred) / moment
    return products


def _weights(opposed: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Each channel's share of the mix. Of two that oppose, the first stays, unless it is far fainter."""
    sources = np.arange(len(power))
    for first, second in np.argwhere(np.triu(opposed)):
        stays, goes = (second, first) if power[second] > 4 * power[first] else (first, second)
        sources[goes] = sources[stays]
    return (np.bincount(sources, minlength=len(power)) / len(power)).astype(np.float32)


def _own_sources(powers: np.ndarray) -> list[int]:
    """The channels, from 1, that often sound while all others rest. Each is judged by its own loudness."""
    floor, peak = np.percentile(powers, [10, 98], axis=0)
    sounding = powers > np.maximum(np.maximum(APART * floor, peak / APART**2), AUDIBLE)
    levels = np.where(sounding.any(axis=0), powers / np.maximum(peak, AUDIBLE), 0)
    alone = (sounding & (levels > APART * np.sort(levels, axis=1)[:, -2:-1])).sum(axis=0)
    own = alone >= np.maximum(OWN_MOMENTS, OWN_SHARE * sounding.sum(axis=0))
    return [int(index) + 1 for index in np.flatnonzero(own)]

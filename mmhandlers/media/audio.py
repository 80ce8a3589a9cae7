"""From a recording, a video's sound track or bare samples to mono float32 at one rate."""

import io
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile

from mmhandlers.errors import MediaError
from mmhandlers.media import workers
from mmhandlers.media.budget import Budget
from mmhandlers.media.channels import BLOCK_SAMPLES, Block, Mixer
from mmhandlers.media.failures import damaged, failing_as
from mmhandlers.media.integrity import check_whole
from mmhandlers.media.listening import EVERYTHING, Listening
from mmhandlers.media.sound_streams import check_rate
from mmhandlers.media.spool import spooled
from mmhandlers.media.tracks import OGG_STREAM_START, PADDING_SECONDS, Track, counts_frames

MAX_PEAK = 4  # float audio may overshoot 1; beyond this it is on another scale
NEVER = 1e9  # seconds, for a stretch with no end
SOUNDFILE_FORMATS = ("wav", "w64", "aiff", "flac", "ogg", "mp3")

NOT_SAMPLES = "the samples are not a flat list of numbers. Send one channel, as floats from -1 to 1."
NOT_FINITE = "the audio holds NaN or infinite samples. Send finite values from -1 to 1."


class _SoundStream(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # or soundfile seeks after each block, which disturbs the MP3 decoder


class Sound(NamedTuple):
    samples: np.ndarray
    start: float  # seconds on the file's clock
    warnings: tuple[str, ...] = ()  # each reads on from the name of a field
    channels: int = 1  # that the track has


def decode_audio(data: bytes, budget: Budget, rate: int, listening: Listening = EVERYTHING) -> Sound:
    """Decode the chosen track, channel and stretch of a file to mono float32 at `rate`, in a worker."""
    facts: list[Any] = []

    def blocks() -> Iterator[np.ndarray]:
        for piece in workers.stream(budget, _decode, data, budget, rate, listening):
            if isinstance(piece, np.ndarray):
                yield piece
            else:
                facts.extend(piece)

    return Sound(spooled(blocks()), *facts)


def _decode(data: bytes, budget: Budget, rate: int, listening: Listening) -> Iterator[np.ndarray | tuple]:
    """Yield the samples in blocks, and then the other fields of a Sound."""
    with failing_as(damaged("audio")):
        track = Track(data, listening.track, budget)
        wanted = listening.counted_from(track.offset)
        if wanted.end <= 0:
            raise MediaError(f"its sound begins at {track.offset:,.2f} s. Choose a later 'end'.")
        extent = track.measure(wanted)
        check_whole(data, "audio", budget)
        is_plain = wanted.is_whole and track.format in SOUNDFILE_FORMATS  # libsndfile is the faster
        file = _open_soundfile(data, extent.sounding) if is_plain else None
        mixer = Mixer(wanted.channel)
        with closing(track.blocks(wanted) if file is None else _soundfile_blocks(file)) as blocks:
            count = yield from _paid_for(mixer.mix(blocks), wanted, extent.reached, budget, rate)
    if not count:
        raise _empty(wanted, track.offset + extent.reached)
    start = track.offset + round(wanted.start * rate) / rate
    yield start, (*track.warnings, *mixer.warnings()), mixer.channels


def convert_samples(
    samples: Sequence[float] | np.ndarray,
    source_rate: int,
    budget: Budget,
    rate: int,
    wanted: Listening = EVERYTHING,
) -> Sound:
    """Check bare mono samples, and resample the chosen stretch to float32 at `rate`."""
    check_rate(source_rate)
    if {wanted.track, wanted.channel} - {None, 1}:
        raise MediaError("bare samples are one track of one channel. Leave out 'track' and 'channel'.")
    with failing_as(NOT_SAMPLES):
        seconds = len(samples) / source_rate
        budget.check("seconds", min(seconds, wanted.end) - wanted.start)
        if not isinstance(samples, np.ndarray):
            kinds = set(map(type, samples))
            if bool in kinds or not all(issubclass(kind, int | float | np.number) for kind in kinds):
                raise MediaError(NOT_SAMPLES)
        values = np.asarray(samples)
        if values.ndim != 1 or values.dtype.kind not in "fiu":
            raise MediaError(NOT_SAMPLES)
    if not np.isfinite(values).all():
        raise MediaError(NOT_FINITE)
    peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if peak > (MAX_PEAK if values.dtype.kind == "f" else 1):
        raise MediaError(
            "the samples lie far outside -1 to 1, so their scale is unknown. "
            "Divide 16-bit values by 32768, or send a WAV file."
        )
    values = values[wanted.since * source_rate : math.ceil(min(wanted.until, seconds + 1) * source_rate)]
    starts = range(0, len(values), BLOCK_SAMPLES)
    blocks = ((source_rate, values[start : start + BLOCK_SAMPLES].astype(np.float32)) for start in starts)
    if not len(converted := spooled(_paid_for(blocks, wanted, seconds, budget, rate))):
        raise _empty(wanted, seconds)
    return Sound(converted, round(wanted.start * rate) / rate)


def _empty(wanted: Listening, seconds: float) -> MediaError:
    if wanted.is_whole:
        return MediaError("the audio holds no samples. Send a recording that is not empty.")
    return MediaError(f"nothing lies between 'start' and 'end': the recording lasts {seconds:.2f} s.")


def _open_soundfile(data: bytes, seconds: float) -> _SoundStream | None:
    """libsndfile, if it sees all of the recording: it stops at a guessed length or a joined file's seam."""
    if data.startswith(OGG_STREAM_START) and data.count(OGG_STREAM_START) > 1:
        return None
    with suppress(soundfile.SoundFileError):
        file = _SoundStream(io.BytesIO(data))
        slack = 3 * 1152 / file.samplerate if file.format == "MP3" else PADDING_SECONDS
        guessed = file.format == "MP3" and not counts_frames(data)
        if (0 if guessed else -slack) <= file.frames / file.samplerate - seconds + 1e-6 <= slack:
            return file
        file.close()
    return None


def _soundfile_blocks(file: _SoundStream) -> Generator[Block, None, None]:
    with file:
        if file.format == "MP3":
            file.seek(0)  # as soundfile.read does; it changes the last bit of the samples
        check_rate(file.samplerate)
        count = 0
        while len(block := file.read(BLOCK_SAMPLES // file.channels, dtype="float32", always_2d=True)):
            count += len(block)
            yield file.samplerate, block.T
        if count < file.frames - (3 * 1152 if file.format == "MP3" else 0):
            raise MediaError(damaged("audio"))


def _paid_for(
    blocks: Iterable[Block], wanted: Listening, reached: float, budget: Budget, rate: int
) -> Generator[np.ndarray, None, int]:
    """Yield the stretch from blocks that begin at `wanted.since`, and return its length in samples.

    The expected seconds are paid first, and settled by the samples, since packets and headers can lie.
    """
    expected = min(reached, wanted.end) - wanted.start
    paid = max(int(expected - PADDING_SECONDS), 0)  # whole seconds, so that a refund leaves no rounding error
    budget.spend("seconds", paid)
    first, stop = (
        round(min(time, NEVER) * rate) - wanted.since * rate for time in (wanted.start, wanted.end)
    )
    position = count = 0
    try:
        for block in _resampled(blocks, wanted, paid, budget, rate):
            kept = block[max(first - position, 0) : max(stop - position, 0)]
            position, count = position + len(block), count + len(kept)
            if not np.isfinite(kept).all():
                raise MediaError(NOT_FINITE)
            yield kept
        budget.spend("seconds", count / rate - paid)
    except Exception:
        budget.refund("seconds", paid)
        raise
    return count


def _resampled(
    blocks: Iterable[Block], wanted: Listening, paid: float, budget: Budget, rate: int
) -> Iterator[np.ndarray]:
    position = float(wanted.since)
    for source_rate, run in groupby(blocks, key=lambda block: block[0]):
        resampler = av.AudioResampler("flt", "mono", rate)
        count = given = 0
        for _, block in run:
            count += len(block)
            budget.check_time()
            budget.check(
                "seconds", min(position + count / source_rate, wanted.end) - wanted.start - paid - 1e-6
            )
            output = block if source_rate == rate else _resample(resampler, block, source_rate)
            given += len(output)
            yield output
        if source_rate != rate:
            # Silence pushes the last samples out of the filter, even those of a clip shorter than it.
            rest = _resample(resampler, np.zeros(source_rate // 10, np.float32), source_rate)
            yield rest[: max(-(-count * rate // source_rate) - given, 0)]
        position += count / source_rate


def _resample(resampler: av.AudioResampler, block: np.ndarray, source_rate: int) -> np.ndarray:
    frame = av.AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
    frame.sample_rate = source_rate
    return np.concatenate([block[:0], *(piece.to_ndarray()[0] for piece in resampler.resample(frame))])

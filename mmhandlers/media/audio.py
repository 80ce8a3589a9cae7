"""From a recording, a video's sound track or bare samples to mono float32 at one rate."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

import av
import numpy as np
import soundfile
from av.container import InputContainer
from av.stream import Disposition

from mmhandlers.errors import MediaError
from mmhandlers.media import containers
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as
from mmhandlers.media.integrity import check_whole

Block = tuple[int, np.ndarray]  # a sample rate, and mono float32 samples

MIN_RATE, MAX_RATE = 1_000, 768_000
BLOCK_SAMPLES = 1 << 16
MAX_PEAK = 4  # float audio may overshoot 1; beyond this it is on another scale
PADDING_SECONDS = 0.5  # the most that encoders add around a recording
MAX_PACKET_SECONDS = 70  # no codec has longer ones: it is a jump of the clock, as in joined files
OGG_STREAM_START = b"OggS\0\2"
SOUNDFILE_FORMATS = ("wav", "w64", "aiff", "flac", "ogg", "mp3")
AMR_PAUSE_BYTES = 7

UNKNOWN = (
    "the file is not audio in a supported format, or it is cut short. "
    "Send a whole WAV, FLAC, OGG, MP3, M4A, WebM or AMR file."
)
NOT_SAMPLES = "the samples are not a flat list of numbers. Send one channel, as floats from -1 to 1."
NOT_FINITE = "the audio holds NaN or infinite samples. Send finite values from -1 to 1."


class _SoundStream(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # or soundfile seeks after each block, which disturbs the MP3 decoder


def decode_audio(data: bytes, budget: Budget, rate: int) -> np.ndarray:
    """Decode a file to mono float32 at `rate`, with its channels averaged."""
    with failing_as(damaged("audio")):
        with containers.open_container(data, UNKNOWN, containers.AUDIO_CODECS) as container:
            seconds = _measure(data, container, budget)
            format_name = container.format.name
        check_whole(data, "audio", budget)
        if format_name in SOUNDFILE_FORMATS and (file := _open_soundfile(data, seconds)) is not None:
            with file:
                return _collect(_soundfile_blocks(file), seconds, budget, rate)
        with containers.open_container(data, UNKNOWN, containers.AUDIO_CODECS) as container:
            return _collect(_ffmpeg_blocks(container, budget), seconds, budget, rate)


def convert_samples(
    samples: Sequence[float] | np.ndarray, source_rate: int, budget: Budget, rate: int
) -> np.ndarray:
    """Check bare mono samples, and resample them to float32 at `rate`."""
    _check_rate(source_rate)
    with failing_as(NOT_SAMPLES):
        budget.check("seconds", len(samples) / source_rate)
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
    starts = range(0, len(values), BLOCK_SAMPLES)
    blocks = ((source_rate, values[start : start + BLOCK_SAMPLES].astype(np.float32)) for start in starts)
    return _collect(blocks, len(values) / source_rate, budget, rate)


def _sound_track(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise MediaError("the file has no sound track. Send a recording, or a video with sound.")
    tracks = container.streams.audio
    track = max(tracks, key=lambda s: (containers.is_supported(s), bool(s.disposition & Disposition.default)))
    containers.check_codec(track, "WAV, FLAC, MP3, AAC or Opus")
    return track


def _measure(data: bytes, container: InputContainer, budget: Budget) -> float:
    """Add up the packets' lengths, which refuses a long recording without decoding it."""
    track = _sound_track(container)
    tick = float(track.time_base or 0)
    stated = (track.duration or 0) * tick
    exact = container.format.name == "flac" or (container.format.name == "mp3" and _counts_frames(data))
    if exact:
        budget.check("seconds", stated - PADDING_SECONDS)
    if containers.runs_past(data, track, budget.settings.max_seconds + PADDING_SECONDS):
        raise budget.refusal("max_seconds", "the audio is longer than {} seconds", "Send a shorter one")
    seconds = 0.0
    for packet in containers.packets(container, track, budget):
        length = (packet.duration or 0) * tick
        seconds += length if 0 < length < MAX_PACKET_SECONDS else 0
        budget.check("seconds", seconds - PADDING_SECONDS)
    if exact and seconds < stated - 0.001:
        raise MediaError(damaged("audio"))
    return seconds


def _counts_frames(mp3: bytes) -> bool:
    """Whether an MP3 states its length. Otherwise the length is a guess from the first bit rate."""
    start = 0
    if mp3.startswith(b"ID3"):
        start = 10 + sum(byte << shift for byte, shift in zip(mp3[6:10], (21, 14, 7, 0), strict=True))
    return any(mark in mp3[start : start + 48] for mark in (b"Xing", b"Info", b"VBRI"))


def _open_soundfile(data: bytes, seconds: float) -> _SoundStream | None:
    """libsndfile, if it sees all of the recording: it stops at a guessed length or a joined file's seam."""
    if data.startswith(OGG_STREAM_START) and data.count(OGG_STREAM_START) > 1:
        return None
    with suppress(soundfile.SoundFileError):
        file = _SoundStream(io.BytesIO(data))
        slack = 3 * 1152 / file.samplerate if file.format == "MP3" else PADDING_SECONDS
        guessed = file.format == "MP3" and not _counts_frames(data)
        if (0 if guessed else -slack) <= file.frames / file.samplerate - seconds + 1e-6 <= slack:
            return file
        file.close()
    return None


def _soundfile_blocks(file: _SoundStream) -> Iterator[Block]:
    if file.format == "MP3":
        file.seek(0)  # as soundfile.read does; it changes the last bit of the samples
    count = 0
    while len(block := file.read(BLOCK_SAMPLES // file.channels, dtype="float32", always_2d=True)):
        count += len(block)
        with np.errstate(all="ignore"):
            mono = block.mean(axis=1)
        yield file.samplerate, mono
    if count < file.frames - (3 * 1152 if file.format == "MP3" else 0):
        raise MediaError(damaged("audio"))


def _ffmpeg_blocks(container: InputContainer, budget: Budget) -> Iterator[Block]:
    track = _sound_track(container)
    decoder = track.codec_context
    decoder.options = {"err_detect": "crccheck+explode" if decoder.name == "flac" else "crccheck"}
    for packet in containers.packets(container, track, budget):
        if decoder.name in ("amrnb", "amrwb") and packet.size <= AMR_PAUSE_BYTES:
            # A phone marks 20 ms of silence this way, and FFmpeg's decoder refuses the mark.
            yield decoder.sample_rate, np.zeros(decoder.sample_rate // 50, np.float32)
        else:
            yield from map(_mono, decoder.decode(packet))
    yield from map(_mono, decoder.decode(None))


def _mono(frame: av.AudioFrame) -> Block:
    values = frame.to_ndarray()
    channels = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    with np.errstate(all="ignore"):
        mono = channels.mean(axis=0, dtype=np.float32)
    if values.dtype.kind == "f":
        return frame.sample_rate, mono
    full_scale = np.float32(2 ** (8 * values.itemsize - 1))
    return frame.sample_rate, mono / full_scale - np.float32(values.dtype.kind == "u")


def _collect(blocks: Iterable[Block], expected: float, budget: Budget, rate: int) -> np.ndarray:
    """Pay for the `expected` seconds first, and settle by the samples, since packets and headers can lie."""
    paid = max(int(expected - PADDING_SECONDS), 0)  # whole seconds, so that a refund leaves no rounding error
    budget.spend("seconds", paid)
    try:
        samples, seconds = _join(blocks, paid, budget, rate)
        budget.spend("seconds", seconds - paid)
    except Exception:
        budget.refund("seconds", paid)
        raise
    return samples


def _join(blocks: Iterable[Block], paid: float, budget: Budget, rate: int) -> tuple[np.ndarray, float]:
    """The blocks resampled and joined, and their length in seconds."""
    output = bytearray()  # grows in place, where joining arrays would need the memory twice
    seconds = 0.0
    for source_rate, run in groupby(blocks, key=lambda block: block[0]):
        _check_rate(source_rate)
        resampler = av.AudioResampler("flt", "mono", rate)
        start, count = len(output), 0
        for _, block in run:
            count += len(block)
            budget.check_time()
            budget.check("seconds", seconds + count / source_rate - paid)
            output += block.tobytes() if source_rate == rate else _resample(resampler, block, source_rate)
        if source_rate != rate:
            # Silence pushes the last samples out of the filter, even those of a clip shorter than it.
            output += _resample(resampler, np.zeros(source_rate // 10, np.float32), source_rate)
            del output[start + 4 * -(-count * rate // source_rate) :]
        seconds += count / source_rate
    samples = np.frombuffer(output, np.float32)
    if not len(samples):
        raise MediaError("the audio holds no samples. Send a recording that is not empty.")
    if not np.isfinite([samples.min(), samples.max()]).all():
        raise MediaError(NOT_FINITE)
    return samples, seconds


def _resample(resampler: av.AudioResampler, block: np.ndarray, source_rate: int) -> bytes:
    frame = av.AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
    frame.sample_rate = source_rate
    return b"".join(piece.to_ndarray().tobytes() for piece in resampler.resample(frame))


def _check_rate(rate: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise MediaError(f"the sample rate is not between {MIN_RATE:,} and {MAX_RATE:,} Hz. Check it.")

"""Choose among a file's sound streams, and turn one's packets into samples."""

import re
from collections.abc import Iterable, Iterator

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from mmhandlers.errors import MediaError
from mmhandlers.media import containers
from mmhandlers.media.channels import BLOCK_SAMPLES, Block

Frame = tuple[int | None, int, np.ndarray]  # a stamp, a sample rate, and float32 samples: (channels, count)

MIN_RATE, MAX_RATE = 1_000, 768_000
AMR_PAUSE_BYTES = 7
MOST_NAMED = 8  # tracks, in a warning


def choose_stream(container: InputContainer, number: int | None) -> av.AudioStream:
    """The stream with that number, from 1; or the default one among those that can be decoded."""
    streams = container.streams.audio
    if not streams:
        raise MediaError("the file has no sound track. Send a recording, or a video with sound.")
    if number and number > len(streams):
        raise MediaError(f"there is no sound track {number}. Choose 'track' from 1 to {len(streams)}.")
    stream = max(
        streams[number - 1 : number] if number else streams,
        key=lambda each: (containers.is_supported(each), bool(each.disposition & Disposition.default)),
    )
    containers.check_codec(stream, "WAV, FLAC, MP3, AAC or Opus")
    return stream


def not_heard(container: InputContainer, heard: av.AudioStream) -> list[str]:
    """A warning about the other streams, if there are any."""
    names = {stream.index: _name(number, stream) for number, stream in enumerate(container.streams.audio, 1)}
    chosen, others = names.pop(heard.index), list(names.values())
    listed = ", ".join(others[:MOST_NAMED]) + (" and more" if others[MOST_NAMED:] else "")
    cause = f"has {len(others) + 1} sound tracks. Track {chosen} was heard, and not {listed}."
    return [f"{cause} Choose one with 'track'."] if others else []


def decode_packets(stream: av.AudioStream, packets: Iterable[av.Packet]) -> Iterator[Frame]:
    decoder = stream.codec_context
    decoder.options = {"err_detect": "crccheck+explode" if decoder.name == "flac" else "crccheck"}
    is_amr = decoder.name in ("amrnb", "amrwb")
    for packet in packets:
        if is_amr and packet.size <= AMR_PAUSE_BYTES:
            # A phone marks 20 ms of silence this way, and FFmpeg's decoder refuses the mark.
            check_rate(decoder.sample_rate)
            yield packet.pts, decoder.sample_rate, np.zeros((1, decoder.sample_rate // 50), np.float32)
        else:
            yield from map(_floats, decoder.decode(packet))
    yield from map(_floats, decoder.decode(None))


def silence(seconds: float, rate: int, channels: int) -> Iterator[Block]:
    """In blocks, so that a limit can stop it before it fills memory."""
    count, step = round(seconds * rate), BLOCK_SAMPLES // channels
    for start in range(0, count, step):
        yield rate, np.zeros((channels, min(step, count - start)), np.float32)


def check_rate(rate: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise MediaError(f"the sample rate is not between {MIN_RATE:,} and {MAX_RATE:,} Hz. Check it.")


def _name(number: int, stream: av.AudioStream) -> str:
    language = stream.language or "und"
    return (
        f"{number} ({language})"
        if language != "und" and re.fullmatch("[a-z]{2,3}", language)
        else str(number)
    )


def _floats(frame: av.AudioFrame) -> Frame:
    check_rate(frame.sample_rate)
    values = frame.to_ndarray()
    channels = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    with np.errstate(all="ignore"):
        samples = channels.astype(np.float32, copy=False)
    if values.dtype.kind != "f":
        samples = samples / np.float32(2 ** (8 * values.itemsize - 1)) - np.float32(values.dtype.kind == "u")
    return frame.pts, frame.sample_rate, samples

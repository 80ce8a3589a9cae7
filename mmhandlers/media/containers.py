"""Open audio and video files with FFmpeg, confined to their own bytes and to common formats."""

import io
from collections.abc import Collection, Iterator
from contextlib import suppress

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from mmhandlers.errors import MediaError
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as

# No playlists (hls, dash, concat): they name other files.
FORMATS = ("wav", "w64", "aiff", "caf", "flac", "ogg", "mp3", "aac", "amr", "mov", "matroska", "avi", "gif")
AUDIO_CODECS = (
    *("aac", "ac3", "eac3", "alac", "amrnb", "amrwb", "libopencore_amrnb", "libopencore_amrwb", "flac"),
    *("mp2", "mp2float", "mp3", "mp3float", "opus", "libopus", "vorbis", "libvorbis"),
    *("adpcm_ima_wav", "adpcm_ms", "gsm_ms", "pcm_alaw", "pcm_mulaw", "pcm_u8", "pcm_s8"),
    *(f"pcm_{sample}{order}" for sample in ("s16", "s24", "s32", "f32", "f64") for order in ("le", "be")),
)
VIDEO_CODECS = (
    *("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg4", "msmpeg4", "msmpeg4v2", "h263"),
    *("mpeg1video", "mpeg2video", "mjpeg", "prores", "theora", "gif", "rawvideo"),
)


def open_container(data: bytes, unknown: str, probe_with: Collection[str] = ()) -> InputContainer:
    """Open a file, or raise MediaError(unknown). Only the decoders in `probe_with` may run meanwhile."""
    options = {
        "format_whitelist": ",".join(FORMATS),
        "protocol_whitelist": "none",
        "codec_whitelist": ",".join(probe_with) or "none",
    }
    with failing_as(unknown):
        return av.open(io.BytesIO(data), "r", options=options, metadata_errors="replace")


def video_streams(container: InputContainer) -> list[av.VideoStream]:
    """The streams of moving pictures, which cover art is not."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def video_stream(container: InputContainer) -> av.VideoStream | None:
    return next(iter(video_streams(container)), None)


def is_supported(stream: Stream) -> bool:
    return stream.codec_context is not None and stream.codec_context.name in (*AUDIO_CODECS, *VIDEO_CODECS)


def check_codec(stream: Stream, advice: str) -> None:
    if not is_supported(stream):
        raise MediaError(f"the file's {stream.type} codec is not supported. Convert it to {advice}.")


def runs_past(data: bytes, stream: Stream, seconds: float) -> bool:
    """Whether a seek finds a packet past `seconds`, which is far quicker than counting packets up to it."""
    stated = stream.container.duration if isinstance(stream.container, InputContainer) else None
    if not stream.time_base or (stated and stated <= seconds * av.time_base):
        return False
    ticks = int(seconds / stream.time_base)
    probe_with = AUDIO_CODECS if stream.type == "audio" else ()  # raw AAC has no times until it is probed
    cannot_tell = suppress(av.FFmpegError, OverflowError, StopIteration)
    with cannot_tell, open_container(data, damaged("file"), probe_with) as file:
        track = file.streams[stream.index]
        first = next(file.demux(track)).pts or 0
        file.seek(first + 2 * ticks, stream=track)  # it lands on the key frame before, or the last one
        return (next(file.demux(track)).pts or 0) - first > ticks
    return False


def packets(container: InputContainer, stream: Stream, budget: Budget) -> Iterator[av.Packet]:
    """The stream's packets, without the empty ones that would tell a decoder to finish."""
    for packet in container.demux(stream):
        budget.check_time()
        if packet.size:
            yield packet

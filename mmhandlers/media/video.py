"""List a video's frames from its packets, and decode only those asked for."""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import av
from av.container import InputContainer
from PIL import Image

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media import containers
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as
from mmhandlers.media.integrity import check_whole
from mmhandlers.media.video_colour import beyond_correction, frame_rgb

MAX_FPS = 240  # with max_seconds, bounds the list of frames
# What makes a frame upright, by the signs of a, b, c and d in its display matrix.
TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}
UNKNOWN = (
    "the file is not a video in a supported format, or it is cut short. "
    "Send a whole MP4, WebM, MOV, MKV, AVI or GIF file."
)


@dataclass(frozen=True)
class _Index:
    """What the packets say, in ticks of the stream's clock."""

    stamps: list[int]  # of every frame shown, ascending
    keys: list[tuple[int, int]]  # (stamp, packet number) of each place where decoding can start
    last_length: int
    reordered: bool  # the stamps follow the decoding order, so frames must be counted from the start


class VideoFile:
    """A video's timeline. It holds the file's bytes and no frames."""

    def __init__(self, data: bytes, budget: Budget, as_viewed: bool) -> None:
        self._data, self._budget, self._as_viewed = data, budget, as_viewed
        with containers.open_container(data, UNKNOWN) as container:
            stream = _picture_track(container, budget)
            if containers.runs_past(data, stream, budget.settings.max_seconds):
                raise _too_long(budget)
            self._index = _scan(container, stream, budget)
            tick = stream.time_base or Fraction(0)
            rates = [rate for rate in (stream.guessed_rate, stream.average_rate, stream.base_rate) if rate]
            self._aspect = float(stream.sample_aspect_ratio or 1)
            self.warnings = _not_seen(container)  # each reads on from the name of a field
        check_whole(data, "video", budget)
        first, (above, below) = self._index.stamps[0], tick.as_integer_ratio()
        self.times: Sequence[float] = tuple((stamp - first) * above / below for stamp in self._index.stamps)
        self.fps, self.duration = _pace(self.times, float(tick), self._index.last_length, rates)
        # Only a decoded frame tells its rotation.
        (frame,) = self._decode([0])
        self._turn = _turn(frame)
        self._stored_size = max(round(frame.width * self._aspect), 1), frame.height
        budget.check_picture(*self._stored_size)
        self.warnings += beyond_correction(data, frame) + (
            () if as_viewed else frame_rgb(frame, False).warnings
        )
        sideways = self._turn is not None and self._turn.name not in (
            "FLIP_LEFT_RIGHT",
            "FLIP_TOP_BOTTOM",
            "ROTATE_180",
        )
        self.size: tuple[int, int] = self._stored_size[::-1] if sideways else self._stored_size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """The frames at ascending, possibly repeated `indices`, one at a time, as upright RGB."""
        wanted = [int(index) for index in indices]
        if any(earlier > later for earlier, later in pairwise([0, *wanted, len(self.times) - 1])):
            raise MediaError(f"the frames asked for must ascend from 0 to at most {len(self.times) - 1}.")
        self._budget.spend("frames", len(wanted))
        return self._pictures(wanted)

    def _pictures(self, indices: list[int]) -> Iterator[Image.Image]:
        try:
            with failing_as(damaged("video")):
                for frame in self._decode(indices):
                    self._budget.check_time()
                    # Stretches pixels that are not square, and frames of a stream that changes its size.
                    picture = frame_rgb(frame, self._as_viewed).image.resize(self._stored_size)
                    yield picture if self._turn is None else picture.transpose(self._turn)
        except MediaError:
            self._budget.refund("frames", len(indices))
            raise

    def _decode(self, indices: list[int]) -> Iterator[av.VideoFrame]:
        stamps = self._index.stamps
        with containers.open_container(self._data, UNKNOWN) as container:
            reader = _Reader(container, self._index, self._budget)
            for index in indices:
                frame, stamp = reader.advance(stamps[index])
                # A packet may show nothing (a reference frame of VP8): the next frame stands for it.
                if frame.is_corrupt or stamp > stamps[min(index + 1, len(stamps) - 1)]:
                    raise MediaError(damaged("video"))
                yield frame


class _Reader:
    """Moves forward through a video, passing over the packets that the next wanted frame does not need."""

    def __init__(self, container: InputContainer, index: _Index, budget: Budget) -> None:
        self._index = index
        self._start = 0  # the number of the first packet worth decoding
        self._frames = self._read(container, budget)
        self._current: tuple[av.VideoFrame, int] | None = None

    def advance(self, stamp: int) -> tuple[av.VideoFrame, int]:
        """The first frame at or after `stamp`, and its own stamp."""
        keys = self._index.keys
        nearest = 0 if self._index.reordered else bisect_right(keys, stamp, key=lambda key: key[0]) - 1
        self._start = keys[max(nearest, 0)][1]
        while self._current is None or self._current[1] < stamp:
            self._current = next(self._frames, None)
            if self._current is None:
                raise MediaError(damaged("video"))
        return self._current

    def _read(self, container: InputContainer, budget: Budget) -> Iterator[tuple[av.VideoFrame, int]]:
        for count, frame in enumerate(self._decode(container, budget)):
            budget.check_picture(frame.width, frame.height)
            yield frame, self._index.stamps[count] if self._index.reordered else frame.pts or 0

    def _decode(self, container: InputContainer, budget: Budget) -> Iterator[av.VideoFrame]:
        stream = _picture_track(container, budget)
        decoder = stream.codec_context
        # The stream may be larger than its header says. FFmpeg counts the padding of rows and blocks too.
        decoder.options = {"max_pixels": str(min(budget.settings.max_image_pixels + 2**20, 2**31 - 1))}
        skipped = False
        for number, packet in enumerate(containers.packets(container, stream, budget)):
            if number < self._start:
                skipped = True
                continue
            if skipped and decoder.is_open:
                decoder.flush_buffers()
            skipped = False
            packet.pts = _stamp(packet)
            yield from decoder.decode(packet)
        yield from decoder.decode(None)


def open_video(data: bytes, budget: Budget, as_viewed: bool = True) -> VideoFile:
    """Read a video's timeline and size, and check them against the limits."""
    with failing_as(damaged("video")):
        return VideoFile(data, budget, as_viewed)


def _picture_track(container: InputContainer, budget: Budget) -> av.VideoStream:
    stream = containers.video_stream(container)
    if stream is None:
        raise MediaError("the file has no video track. Send a video, or send this file as audio.")
    containers.check_codec(stream, "H.264, H.265, VP9 or AV1")
    budget.check_picture(stream.codec_context.width, stream.codec_context.height)
    return stream


def _not_seen(container: InputContainer) -> tuple[str, ...]:
    count = len(containers.video_streams(container))
    warning = f"has {count} video tracks, and only the first was seen. Send another in a file of its own."
    return (warning,) if count > 1 else ()


def _too_long(budget: Budget) -> LimitError:
    return budget.refusal("max_seconds", "the video is longer than {} seconds", "Send a shorter one")


def _stamp(packet: av.Packet) -> int:
    return packet.pts if packet.pts is not None else packet.dts or 0


def _scan(container: InputContainer, stream: av.VideoStream, budget: Budget) -> _Index:
    reordered = container.format.name == "avi" and stream.codec_context.name in ("h264", "hevc")
    max_seconds, tick = budget.settings.max_seconds, float(stream.time_base or 0)
    stamps: list[int] = []
    keys: list[tuple[int, int]] = []
    last = (-(2**63), 0)
    for number, packet in enumerate(containers.packets(container, stream, budget)):
        stamp = (packet.dts or 0) if reordered else _stamp(packet)
        if packet.is_corrupt:
            raise MediaError(damaged("video"))
        # Each frame of a GIF draws on the one before.
        if not keys if container.format.name == "gif" else packet.is_keyframe:
            keys.append((stamp, number))
        # No player shows what an edit list hides, or what refers to frames before the file's start.
        if keys and stamp >= keys[0][0] and not packet.is_discard:
            stamps.append(stamp)
            last = max(last, (stamp, packet.duration or 0))
        if number > max_seconds * MAX_FPS or (stamps and (stamp - stamps[0]) * tick > max_seconds):
            raise _too_long(budget)
    if not stamps:
        raise MediaError(damaged("video"))
    return _Index(sorted(stamps), sorted(keys), last[1], reordered)


def _pace(
    times: Sequence[float], tick: float, last_length: int, rates: list[Fraction]
) -> tuple[float, float]:
    """Frames per second, and seconds. A stated rate counts only if every frame keeps to it."""
    for rate in map(float, rates):
        on_time = all(abs(time - number / rate) <= min(tick, 0.002) for number, time in enumerate(times))
        if on_time and last_length * tick <= 1 / rate + tick:
            return rate, len(times) / rate
    duration = times[-1] + (last_length * tick or times[-1] / max(len(times) - 1, 1) or 1)
    return len(times) / duration, duration


def _turn(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    largest = max(abs(a), abs(b), abs(c), abs(d), 1)
    return TURNS.get((round(a / largest), round(b / largest), round(c / largest), round(d / largest)))

"""One sound track of a file, read with FFmpeg on the file's own clock."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile
from typing import NamedTuple, cast

import av
from av.container import InputContainer

from mmhandlers.errors import MediaError
from mmhandlers.media import containers
from mmhandlers.media.budget import Budget
from mmhandlers.media.channels import Block
from mmhandlers.media.failures import damaged
from mmhandlers.media.listening import Listening
from mmhandlers.media.sound_streams import choose_stream, decode_packets, not_heard, silence

PADDING_SECONDS = 0.5  # the most that encoders add around a recording
MAX_PACKET_SECONDS = 70  # no codec has longer ones: it is a jump of the clock
GAP_SECONDS = 0.25  # a clock that is less far ahead of the samples only jitters
SETTLING_SECONDS = 2  # a decoder that starts midway lacks what earlier packets held
LATEST_START_SECONDS = 600  # a file that opens later than this was cut from a stream
CLOCKED_FORMATS = ("mov", "matroska", "avi", "ogg")  # in the others, time is only the count of samples
OGG_STREAM_START = b"OggS\0\2"

UNKNOWN = (
    "the file is not audio in a supported format, or it is cut short. "
    "Send a whole WAV, FLAC, OGG, MP3, M4A, WebM or AMR file."
)


class Extent(NamedTuple):
    """What the packets of a stretch say, in seconds."""

    sounding: float  # their lengths, added up
    reached: float  # where the last one ends, gaps included


class Track:
    """A track's times count from its first sample, which sounds at `offset` on the file's clock."""

    def __init__(self, data: bytes, number: int | None, budget: Budget) -> None:
        self._data, self._budget = data, budget
        with self._open() as container:
            stream = choose_stream(container, number)
            self._index, self._tick = stream.index, float(stream.time_base or 0)
            self._stated = (stream.duration or 0) * self._tick
            self.format = container.format.name.partition(",")[0]
            # Ogg files that were joined each have their own clock, and their own settings for the decoder.
            self._chained = self.format == "ogg" and data.find(OGG_STREAM_START, data.find(b"OggS\0\0")) > 0
            self._clocked = self.format in CLOCKED_FORMATS and not self._chained
            self.warnings = [] if number else not_heard(container, stream)
            frames = decode_packets(stream, containers.packets(container, stream, budget))
            self._zero = (next(frames, (0,))[0] or 0) * self._tick
            self.offset = self._offset(container) if self._clocked else 0.0

    def measure(self, wanted: Listening) -> Extent:
        """Go through a stretch's packets, which refuses a long one without decoding it."""
        exact = self.format == "flac" or (self.format == "mp3" and counts_frames(self._data))
        sounding, reached = 0.0, None
        with self._from(wanted) as (stream, packets):
            self._refuse_at_a_glance(stream, wanted, self._stated if exact else 0)
            for packet in packets:
                time, length = self._span(packet)
                reached = time if reached is None else reached
                if exact and time > reached + 0.001:
                    raise MediaError(damaged("audio"))
                reached = max(reached, time + length) if self._clocked else reached + length
                sounding += length
                self._budget.check("seconds", min(reached, wanted.end) - wanted.start - PADDING_SECONDS)
                if reached >= wanted.until:
                    return Extent(sounding, reached)
        if exact and (reached or 0) + self._zero < self._stated - 0.001:
            raise MediaError(damaged("audio"))
        return Extent(sounding, reached or 0)

    def blocks(self, wanted: Listening) -> Generator[Block, None, None]:
        """The samples from `wanted.since` to about `wanted.until`, with silence where the clock jumps."""
        position, last_count = -math.inf, 0
        with self._from(wanted) as (stream, packets):
            needed = dropwhile(lambda packet: sum(self._span(packet)) < self._earliest(wanted), packets)
            for stamp, rate, samples in decode_packets(stream, needed):
                time = max(position, 0) if stamp is None else stamp * self._tick - self._zero
                if position == -math.inf or (self._clocked and time > position + GAP_SECONDS):
                    silent = min(time, wanted.until) - max(position, wanted.since)
                    yield from silence(silent, rate, len(samples))
                    position = time
                elif (
                    max(time, position) < wanted.since
                    and samples.shape[1] == last_count
                    and not self._chained
                ):
                    position = time  # Vorbis has wrong stamps where its frames change their length
                if position >= wanted.until:
                    return
                last_count, early = samples.shape[1], round((wanted.since - position) * rate)
                if early < last_count:
                    yield rate, samples[:, max(early, 0) :]
                position += last_count / rate

    def _open(self) -> InputContainer:
        return containers.open_container(self._data, UNKNOWN, containers.AUDIO_CODECS)

    def _offset(self, container: InputContainer) -> float:
        opening = max((container.start_time or 0) / av.time_base, 0)  # of the earliest track of any kind
        if self.format != "ogg" and opening <= LATEST_START_SECONDS:
            opening = 0
        elif self.format != "ogg":  # which players always count from its first page
            self.warnings.append(f"has a clock that opens at {opening:,.2f} s; times count from there.")
        return round(self._zero - opening, 3) if self._zero - opening > GAP_SECONDS else 0.0

    def _refuse_at_a_glance(self, stream: av.AudioStream, wanted: Listening, known_length: float) -> None:
        self._budget.check("seconds", min(known_length, wanted.end) - wanted.start - PADDING_SECONDS)
        latest = wanted.start + self._budget.settings.max_seconds + PADDING_SECONDS
        if wanted.end > latest and containers.runs_past(self._data, stream, latest):
            cause = "the audio is longer than {} seconds by its own clock, gaps included"
            raise self._budget.refusal("max_seconds", cause, "Choose a stretch with 'start' and 'end'")

    def _earliest(self, wanted: Listening) -> float:
        """The time before which no packet is needed."""
        earliest = wanted.since - SETTLING_SECONDS
        return -math.inf if self._chained or earliest <= 0 else earliest

    def _span(self, packet: av.Packet) -> tuple[float, float]:
        """When a packet sounds, and for how long."""
        length = (packet.duration or 0) * self._tick
        return (packet.pts or 0) * self._tick - self._zero, length if 0 < length < MAX_PACKET_SECONDS else 0

    @contextmanager
    def _from(self, wanted: Listening) -> Iterator[tuple[av.AudioStream, Iterator[av.Packet]]]:
        """The packets from somewhere before a stretch: from the file's start, if a seek misses."""
        for earliest in dict.fromkeys((self._earliest(wanted), -math.inf)):
            with self._open() as container:
                stream = cast(av.AudioStream, container.streams[self._index])
                packets = self._ascending(containers.packets(container, stream, self._budget))
                if earliest > 0:
                    first = None
                    with suppress(av.FFmpegError, ArithmeticError):
                        container.seek(int((earliest + self._zero) / self._tick), stream=stream)
                        first = next(packets, None)
                    if first is None or first.pts is None or self._span(first)[0] > earliest + 1:
                        continue
                    packets = chain([first], packets)
                yield stream, packets
                return

    def _ascending(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Where the clock starts again, as in joined files, move the stamps so that it runs on."""
        shift, last, end = 0, -math.inf, 0
        for packet in packets:
            if packet.pts is not None:
                if (last - packet.pts - shift) * self._tick > GAP_SECONDS:
                    shift = end - packet.pts
                last = packet.pts = packet.pts + shift
                end = packet.pts + (packet.duration or 0)
            yield packet


def counts_frames(mp3: bytes) -> bool:
    """Whether an MP3 states its length. Otherwise the length is a guess from the first bit rate."""
    start = 0
    if mp3.startswith(b"ID3"):
        start = 10 + sum(byte << shift for byte, shift in zip(mp3[6:10], (21, 14, 7, 0), strict=True))
    return any(mark in mp3[start : start + 48] for mark in (b"Xing", b"Info", b"VBRI"))

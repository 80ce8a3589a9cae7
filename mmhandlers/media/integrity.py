"""Notice a recording or video that lacks a part. FFmpeg and libsndfile play what is left and say nothing."""

import struct
import zlib

from mmhandlers.errors import MediaError
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as

# A writer that cannot seek back leaves a length from here up; no file within the limits is that long.
PLACEHOLDER_LENGTH = 0x7F00_0000
REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
MP4_BOXES = (b"mdat", b"moov", b"moof")
EBML_SEGMENT, EBML_CLUSTER = 0x18538067, 0x1F43B675
# Timestamp, silent tracks, position, previous size, block, block group, padding, checksum.
CLUSTER_CHILDREN = (0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xEC, 0xBF)


def check_whole(data: bytes, what: str, budget: Budget) -> None:
    """Refuse a file whose own framing promises bytes that are not there."""
    with failing_as(damaged(what)):
        if data.startswith((b"RIFF", b"RIFX", b"FORM")):
            whole = _chunks_fit(data, budget)
        elif data.startswith(b"OggS"):
            whole = _pages_fit(data, budget)
        elif data.startswith(b"\x1a\x45\xdf\xa3"):
            whole = _elements_fit(data, budget)
        elif data.startswith(b"GIF8"):
            whole = data.rstrip(b"\0\r\n ").endswith(b"\0;")
        elif data[4:8] in (b"ftyp", b"wide", b"free", *MP4_BOXES):
            whole = _boxes_fit(data, budget)
        else:
            whole = True
    if not whole:
        raise MediaError(damaged(what))


def _chunks_fit(data: bytes, budget: Budget) -> bool:
    """WAV, AIFF and AVI."""
    header = "<4sI" if data.startswith(b"RIFF") else ">4sI"
    position = 12
    while position + 8 <= len(data):
        budget.check_time()
        name, length = struct.unpack_from(header, data, position)
        position += 8
        if name in (b"data", b"SSND") or data[position : position + 4] == b"movi":
            return position + length <= len(data) or length >= PLACEHOLDER_LENGTH
        position += length + length % 2
    return True


def _boxes_fit(data: bytes, budget: Budget) -> bool:
    """MP4, MOV and M4A."""
    position, name = 0, b""
    while position + 8 <= len(data):
        budget.check_time()
        length, name = struct.unpack_from(">I4s", data, position)
        if length == 1:
            (length,) = struct.unpack_from(">Q", data, position + 8)
        if length < 8:  # zero means "to the end of the file"
            return True
        position += length
    # Phones append data of their own, which is no box and may seem to overrun.
    return name not in MP4_BOXES or (position <= len(data) and name != b"moof")


def _pages_fit(data: bytes, budget: Budget) -> bool:
    """Ogg: every page is intact, and each stream's pages are numbered without a gap."""
    position, flags = 0, 0
    expected: dict[int, int] = {}
    while data.startswith(b"OggS", position):
        budget.check_time()
        flags, stream, number, segments = struct.unpack_from("<B8xII4xB", data, position + 5)
        if not flags & 0b10 and number != expected.get(stream):  # not a stream's first page
            return False
        expected[stream] = number + 1
        length = 27 + segments + sum(data[position + 27 : position + 27 + segments])
        if not _checksum_holds(data[position : position + length]):
            return False
        position += length
    tag_follows = position < len(data) and bool(flags & 0b100) and data.find(b"OggS", position) < 0
    return position == len(data) or tag_follows


def _checksum_holds(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits reversed and nothing inverted."""
    bits = page.translate(REVERSED_BITS)
    checksum = zlib.crc32(bits[:22] + bytes(4) + bits[26:], 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return checksum == int.from_bytes(bits[22:26])


def _elements_fit(data: bytes, budget: Budget) -> bool:
    """WebM and Matroska. A live recording leaves the lengths of its segment and clusters open."""
    position, end, cluster_end = 0, len(data), 0
    while position < end:
        budget.check_time()
        inside_cluster = position < cluster_end
        name, _, position = _number(data, position)
        length, marker, position = _number(data, position)
        length = 0 if length == 2 * marker - 1 else length - marker
        if position + length > end or (inside_cluster and name not in CLUSTER_CHILDREN):
            return False
        if name == EBML_SEGMENT:
            end = position + length if length else end
        elif name == EBML_CLUSTER:
            cluster_end = position + length
        else:
            position += length
    return True


def _number(data: bytes, position: int) -> tuple[int, int, int]:
    """An EBML number, the bit in it that marks its width, and the position after it."""
    width = 9 - data[position].bit_length()
    if width > 8:
        raise ValueError("not an EBML number")
    return int.from_bytes(data[position : position + width]), 1 << 7 * width, position + width

"""Measure how cheaply the media layer refuses an over-limit input, and how it scales.

    python benchmarks/media_limits.py

Each case runs at the default settings, in a process of its own under a memory cap (Linux only).
Memory is the peak of resident memory above its level once the input is in hand.
"""

import gzip
import io
import re
import resource
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mmhandlers.errors import LimitError
from mmhandlers.media.audio import decode_audio
from mmhandlers.media.documents import open_document
from mmhandlers.media.sources import read_source
from mmhandlers.media.video import open_video
from tests.media import files
from tests.media.server import reply, serve

MB = 1_000_000
CAP_BYTES = 4_000 * MB
REFUSAL_SECONDS, REFUSAL_BYTES = 1, 200 * MB


def pages(data: bytes) -> None:
    document = open_document(data, files.budget())
    for number in document.numbers:
        document.render(number)


def sound(data: bytes) -> None:
    decode_audio(data, files.budget(), 16_000)


def frames(data: bytes, step: int = 15) -> None:
    video = open_video(data, files.budget())
    for _ in video.frames(range(0, len(video.times), step)):
        pass


def text(source: str) -> None:
    read_source(source, files.budget())


def download(answer: bytes) -> None:
    with serve({"/": answer}) as server:
        read_source(f"{server.url}/", files.budget(allowed_media_hosts=server.host))


def looped(data: bytes, name: str, times: int) -> bytes:
    """Repeat a file's packets, which is far quicker than encoding a long one."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=name) as target:
        stream = target.add_stream_from_template(source.streams[0])
        originals = [packet for packet in source.demux() if packet.size]
        length = sum(packet.duration for packet in originals)
        for shift in range(0, times * length, length):
            for original in originals:
                packet = av.Packet(bytes(original))
                packet.pts, packet.dts = original.pts + shift, original.dts + shift
                packet.duration, packet.time_base = original.duration, original.time_base
                packet.stream, packet.is_keyframe = stream, original.is_keyframe
                target.mux(packet)
    return file.getvalue()


def long_audio(name: str, codec: str, minutes: int, loudness: float = 1) -> bytes:
    return looped(files.recording(name, codec, loudness * files.tone(48_000, 6)), name, 10 * minutes)


def long_video(minutes: int) -> bytes:
    image = files.picture().resize((640, 360))
    return looped(files.clip(stamps=range(120), rate=30, image=image), "mp4", 15 * minutes)


def scanned_pdf(count: int) -> bytes:
    page = files.picture().resize((850, 1100))
    return files.encode(page, "PDF", save_all=True, append_images=[page] * (count - 1), resolution=100)


def huge_jpeg() -> bytes:
    data = files.encode(files.picture(), "JPEG")
    return data.replace(struct.pack(">HH", 64, 96), struct.pack(">HH", 60_000, 60_000), 1)


Case = tuple[Callable[..., None], Callable[[], bytes]]
REFUSED: dict[str, Case] = {
    "PNG of 10,000 MP": (pages, lambda: files.png(100_000, 100_000, 8, 2, [])),
    "JPEG of 3,600 MP": (pages, huge_jpeg),
    "PDF of 5,000 pages": (pages, lambda: files.blank_pdf(612, 792, 5000)),
    "TIFF of 600 pages": (pages, lambda: files.greys(600, "TIFF")),
    "FLAC of 3 hours": (sound, lambda: files.sound(np.zeros(8000 * 10_800, np.int16), 8000, "FLAC")),
    "WebM audio of 3 hours": (sound, lambda: long_audio("webm", "libopus", 180, 0)),
    "video of 3 hours": (frames, lambda: long_video(180)),
    "3,600 video frames": (lambda data: frames(data, 1), lambda: long_video(2)),
    "base64 of 225 MB": (text, lambda: b"AAAA" * 75 * MB),
    "download stated as 1 TB": (download, lambda: reply(Content_Length=10**12)),
    "download of 250 MB, unstated": (download, lambda: reply(bytes(250 * MB), Content_Length=None)),
    "gzip bomb of 10 GB": (
        download,
        lambda: reply(gzip.compress(bytes(10 * MB)) * 1000, Content_Encoding="gzip"),
    ),
}
READ: dict[str, Case] = {
    "JPEG of 200 MP": (pages, lambda: files.encode(Image.new("RGB", (16_320, 12_240), "teal"), "JPEG")),
    "PDF of 40 pages": (pages, lambda: scanned_pdf(40)),
    "PDF of 400 pages": (pages, lambda: scanned_pdf(400)),
    "M4A of 6 minutes": (sound, lambda: long_audio("ipod", "aac", 6)),
    "M4A of 60 minutes": (sound, lambda: long_audio("ipod", "aac", 60)),
    "video of 1 minute": (frames, lambda: long_video(1)),
    "video of 10 minutes": (frames, lambda: long_video(10)),
}
CASES = REFUSED | READ


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, path: Path) -> bool:
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    read = CASES[name][0]
    data = path.read_text() if read is text else path.read_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, began, outcome = memory("VmRSS"), time.perf_counter(), "read"
    try:
        read(data)
    except LimitError as error:
        outcome = re.findall(r"MMHANDLERS_(\w+)", str(error))[0]
    seconds, peak = time.perf_counter() - began, memory("VmHWM") - before
    cheap = outcome != "read" and seconds < REFUSAL_SECONDS and peak < REFUSAL_BYTES
    met = cheap if name in REFUSED else outcome == "read"
    print(f"| {name} | {outcome} | {seconds:.2f} | {peak / MB:.0f} |", "" if met else "MISSED", flush=True)
    return met


def main() -> int:
    if len(sys.argv) == 3:
        return not measure(sys.argv[1], Path(sys.argv[2]))
    print("| Input | Outcome | Seconds | MB |\n|---|---|---|---|", flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input"
        for name, (_, make) in CASES.items():
            path.write_bytes(make())
            missed |= subprocess.run([sys.executable, __file__, name, path], check=False).returncode != 0
    return missed


if __name__ == "__main__":
    sys.exit(main())

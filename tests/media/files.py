"""Small media files, made on the spot."""

import io
import struct
import tracemalloc
import zlib
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pypdfium2
import soundfile
from PIL import Image

from mmhandlers.media.budget import Budget
from mmhandlers.media.documents import open_document
from mmhandlers.media.sources import read_source
from mmhandlers.settings import Settings

IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF"]
AUDIO_FORMATS = [
    ("wav", "pcm_s16le"),
    ("flac", "flac"),
    ("ogg", "libopus"),
    ("mp3", "libmp3lame"),
    ("ipod", "aac"),
    ("ipod", "alac"),
    ("adts", "aac"),
    ("webm", "libopus"),
    ("matroska", "pcm_u8"),
]
VIDEO_FORMATS = [
    ("mp4", "libx264"),
    ("mov", "mjpeg"),
    ("webm", "libvpx"),
    ("webm", "libvpx-vp9"),
    ("matroska", "libx264"),
    ("avi", "mpeg4"),
    ("avi", "libx264"),
]


def budget(**settings):
    return Budget(Settings(**settings))


def render(data, **settings):
    return open_document(data, budget(**settings)).render(1)


def distance(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def picture():
    """Four colours, so that every turn and flip looks different."""
    colours = np.array([[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (240, 240, 240)]], np.uint8)
    return Image.fromarray(colours.repeat(32, 0).repeat(48, 1))


def encode(image, name, **options):
    file = io.BytesIO()
    if name == "HEIF":
        pillow_heif.from_bytes(image.mode, image.size, image.tobytes()).save(file, **options)
    else:
        image.save(file, name, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows, key=b""):
    """For the depths and headers that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [b"IHDR" + header, *([b"tRNS" + key] if key else []), b"IDAT" + pixels, b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def greys(count, name, **options):
    """Pages or frames of grey 0, 10, 20 and so on."""
    first, *rest = (Image.new("L", (40, 30), 10 * number % 256) for number in range(count))
    return encode(first, name, save_all=True, append_images=rest, **options)


def blank_pdf(width, height, count=1):
    file = io.BytesIO()
    document = pypdfium2.PdfDocument.new()
    for _ in range(count):
        document.new_page(width, height).close()
    document.save(file)
    document.close()
    return file.getvalue()


def tone(rate, seconds=1.0, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def sound(samples, rate, name="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=name)
    return file.getvalue()


def recording(name, codec, samples=None, rate=48_000, **options):
    samples = tone(rate) if samples is None else samples
    file = io.BytesIO()
    with av.open(file, "w", format=name, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def clip(name="mp4", codec="libx264", stamps=range(24), rate=12, image=None, prepare=None, **options):
    """Frame n is grey 10 n, unless `image` is given. Stamps count in 1 / rate seconds."""
    file = io.BytesIO()
    with av.open(file, "w", format=name, options=options) as container:
        tuning = {"g": "8", **({"x264-params": "scenecut=0:b-adapt=0:open-gop=1"} if "264" in codec else {})}
        stream = container.add_stream(codec, rate=rate, options=tuning)
        stream.width, stream.height = image.size if image else (64, 48)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if prepare:
            prepare(stream)
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_image(image or Image.new("RGB", (64, 48), (10 * number % 256,) * 3))
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def memory_at_each_payment(source, **settings):
    """The bytes in memory each time that reading `source` spends from the budget."""
    shared, held = budget(**settings), []
    shared.spend = lambda *_: held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.start()
    try:
        read_source(source, shared)
    finally:
        tracemalloc.stop()
    return held

"""One sRGB picture, written in other colour spaces by the standards' forward formulas."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image

# From linear RGB to XYZ with white at D50, as ICC profiles give them.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0.0, 0.0, 0.8249]])
P3 = np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]])
BT2020 = np.array([[0.6734, 0.1656, 0.1251], [0.2790, 0.6753, 0.0456], [-0.0019, 0.0300, 0.7973]])

PATCHES = [[(210, 60, 40), (60, 190, 70), (50, 70, 200)], [(128, 128, 128), (215, 170, 50), (70, 60, 50)]]
PHOTO = Image.fromarray(np.array(PATCHES, np.uint8).repeat(32, 0).repeat(32, 1))


def light(primaries=SRGB, image=PHOTO):
    values = np.asarray(image) / 255
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    return linear if primaries is SRGB else (linear @ np.linalg.solve(primaries, SRGB).T).clip(0)


def srgb_curve(linear):
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def pq(linear):
    power = (linear * 203 / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(linear):
    shown = linear * 203 / 1000
    scene = shown * (shown @ [0.2627, 0.678, 0.0593])[..., None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def stored(signal):
    return Image.fromarray((signal * 255).round().clip(0, 255).astype(np.uint8))


def profile(primaries, gamma):
    """An ICC profile; a grey one if there are no primaries."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    white, curve = xyz((0.9642, 1, 0.8249)), b"curv\0\0\0\0" + struct.pack(">IHxx", 1, round(gamma * 256))
    tags = {b"wtpt": white, b"kTRC": curve}
    for name, column in zip((b"r", b"g", b"b"), [] if primaries is None else primaries.T, strict=False):
        tags |= {name + b"XYZ": xyz(column), name + b"TRC": curve}
    return _icc(b"mntrGRAYXYZ " if primaries is None else b"mntrRGB XYZ ", tags)


def ink_profile():
    """A press on which each ink only darkens."""
    corners = np.indices((2,) * 4).reshape(4, -1).sum(axis=0)
    grid = b"".join(bytes([255 - 60 * int(inks), 128, 128]) for inks in corners)
    matrix, ramp = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() * 65536)), bytes(range(256))
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + matrix + ramp * 4 + grid + ramp * 3
    return _icc(b"prtrCMYKLab ", {b"A2B0": table})


def _icc(kind, tags):
    start, table, body = 132 + 12 * len(tags), struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data
    header = struct.pack(
        ">I4xI12s12x4s28x3i", start + len(body), 0x02100000, kind, b"acsp", 63190, 65536, 54061
    )
    return header.ljust(128, b"\0") + table + body


def film(signal, primaries, transfer, name="mp4", codec="libx264", tracks=1):
    """Two frames in 10 bits, with the matrix of BT.2020."""
    luma = signal @ [0.2627, 0.678, 0.0593]
    blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    planes = [64 + 876 * luma, 512 + 896 * blue[::2, ::2], 512 + 896 * red[::2, ::2]]
    file = io.BytesIO()
    with av.open(file, "w", format=name) as container:
        streams = [
            container.add_stream(
                codec, rate=2, options={"crf": "4", "x265-params": "log-level=none:bframes=0"}
            )
            for _ in range(tracks)
        ]
        for stream in streams:
            stream.height, stream.width, stream.pix_fmt = *luma.shape, "yuv420p10le"
            context = stream.codec_context
            context.color_primaries, context.color_trc, context.colorspace = primaries, transfer, 9
        container.start_encoding()
        for stream in streams:
            for number in range(2):
                frame = av.VideoFrame(stream.width, stream.height, "yuv420p10le")
                for plane, values in zip(frame.planes, planes, strict=True):
                    rows = np.pad(values, ((0, 0), (0, plane.line_size // 2 - values.shape[1])))
                    plane.update(rows.round().astype("<u2"))
                frame.pts, frame.time_base = number, Fraction(1, 2)
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    return file.getvalue()

"""Tell what a file is by its content."""

import io
import re
from typing import Literal

from PIL.TiffImagePlugin import TiffImageFile

from mmhandlers.errors import MediaError
from mmhandlers.media.containers import open_container, video_stream
from mmhandlers.media.failures import damaged, failing_as

SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PNM": rb"P[1-6f]\s",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f1)",
}
UNKNOWN = "the file is not an image, PDF, recording or video in a supported format. Convert it to one."


def detect_kind(data: bytes) -> Literal["image", "document", "audio", "video"]:
    """A PDF or multi-page TIFF is a document, an animated GIF is an image, and cover art is not video."""
    if is_pdf(data):
        return "document"
    if name := image_format(data):
        with failing_as(damaged("image")):
            return "document" if name == "TIFF" and TiffImageFile(io.BytesIO(data)).is_animated else "image"
    with failing_as(UNKNOWN), open_container(data, UNKNOWN) as container:
        if video_stream(container):
            return "video"
        if container.streams.audio:
            return "audio"
    raise MediaError(UNKNOWN)


def image_format(data: bytes) -> str | None:
    return next((name for name, mark in SIGNATURES.items() if re.match(mark, data, re.DOTALL)), None)


def is_pdf(data: bytes) -> bool:
    # Readers allow some text before the header. An image may quote it in a comment.
    return b"%PDF-" in data[:1024] and image_format(data) is None

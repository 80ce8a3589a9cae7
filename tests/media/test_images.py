import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media.documents import open_document
from mmhandlers.media.sniff import detect_kind
from tests.media.files import IMAGE_FORMATS, budget, distance, encode, greys, picture, png, render

WHITE, BLACK = [255] * 3, [0] * 3


def row(data):
    return np.asarray(render(data))[0].tolist()


def tagged(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = picture()
    image.info["exif"] = exif.tobytes()
    return image


@pytest.mark.parametrize("name", IMAGE_FORMATS)
def test_every_format_gives_the_same_picture_and_none_is_read_in_part(name):
    data = encode(picture(), name)
    document = open_document(data, budget())
    assert (document.numbers, document.paged, document.animated) == ((1,), False, False)
    assert detect_kind(data) == "image"
    assert distance(document.render(1, max_pixels=100), picture()) < 5
    with pytest.raises(MediaError, match="cut short"):
        render(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1", "CMYK"])
def test_clean_images_equal_pillows_conversion(mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).convert(mode)
    for name in {"CMYK": ["JPEG", "TIFF"], "RGB": ["JPEG", "PNG", "WEBP"]}.get(mode, ["PNG", "TIFF", "BMP"]):
        data = encode(noise, name)
        assert render(data).tobytes() == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_is_applied_once_on_every_route(name, orientation):
    stored = tagged(orientation)
    upright = ImageOps.exif_transpose(stored)
    data = encode(stored, name, exif=stored.info["exif"])
    routes = [data]
    if name != "HEIF":
        routes += [Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data)).convert("RGB")]
    for source in routes:
        for result in (render(source), render(source), render(render(source))):
            assert distance(result, upright) < 5
            assert ExifTags.Base.Orientation not in result.getexif()


@pytest.mark.parametrize("orientation", [1, 6])
def test_callers_image_is_left_alone(orientation):
    image = tagged(orientation)
    render(image).paste("black", (0, 0, 9, 9))
    assert (image.tobytes(), image.info) == (picture().tobytes(), tagged(orientation).info)


def test_unreadable_exif_leaves_the_picture_as_stored():
    assert distance(render(encode(picture(), "PNG", exif=b"Exif\0\0nonsense")), picture()) == 0


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "RGBA") for name in ("PNG", "WEBP", "TIFF", "AVIF", "HEIF", "GIF")),
        ("PNG", "LA"),
        ("PNG", "P"),
    ],
)
def test_black_on_transparent_is_black_on_white(name, mode):
    image = Image.new("RGBA", (64, 64))
    image.paste((0, 0, 0, 255), (0, 0, 32, 64))
    pixels = row(encode(image.convert(mode), name))
    assert np.allclose([pixels[0], pixels[-1]], [BLACK, WHITE], atol=3)


@pytest.mark.parametrize("mode", ["RGBA", "RGBa", "LA", "La"])
def test_half_transparent_black_is_grey(mode):
    assert row(Image.new(mode, (1, 1), (0,) * (len(mode) - 1) + (128,))) == [[127] * 3]


@pytest.mark.parametrize(
    ("depth", "colour_type", "pixels", "key"),
    [
        (2, 0, b"\x10", [1]),
        (4, 0, b"\x03", [3]),
        (8, 0, b"\0\x09", [9]),
        (16, 0, b"\0\0\x12\x34", [0x1234]),
        (8, 2, b"\0\0\0\1\2\3", [1, 2, 3]),
        (16, 2, bytes(6) + b"\1\2\3\4\5\6", [0x102, 0x304, 0x506]),
    ],
)
def test_colour_key_is_white(depth, colour_type, pixels, key):
    assert row(png(2, 1, depth, colour_type, [pixels], struct.pack(f">{len(key)}H", *key))) == [BLACK, WHITE]


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([2570, 25700, 51400], "<u2", [10, 100, 200]),
        ([2570, 25700, 51400], ">u2", [10, 100, 200]),
        ([300, 400, 555], "<u2", [0, 100, 255]),
        ([30000, 30100, 30255], "<u2", [0, 100, 255]),
        ([25700, 25700], "<u2", [100, 100]),
        ([10, 100, 200], "i4", [10, 100, 200]),
        ([-1000, 0, 1550], "i4", [0, 100, 255]),
        ([0.2, 0.4, 0.8, np.nan], "f4", [51, 102, 204, 255]),
        ([10, 100, 200], "f4", [10, 100, 200]),
    ],
)
def test_deep_grey_is_scaled_not_clipped(values, dtype, expected):
    for name in ["TIFF", "PNG", "PPM"] if dtype == "<u2" else ["TIFF"]:
        assert row(encode(Image.fromarray(np.array([values], dtype)), name)) == [
            [grey] * 3 for grey in expected
        ]


def test_deep_colour_in_a_small_part_of_its_range():
    pixels = struct.pack(">6H", 0, 400, 1020, 1020, 0, 800)
    assert row(png(2, 1, 16, 2, [pixels])) == [[0, 100, 255], [255, 0, 200]]


@pytest.mark.parametrize("size", [(1, 1), (3000, 10)])
def test_specks_and_strips_keep_their_size(size):
    assert render(encode(Image.new("RGB", size), "PNG")).size == size


@pytest.mark.parametrize(("name", "animated"), [("GIF", True), ("WEBP", True), ("PNG", True), ("MPO", False)])
def test_further_pictures_are_not_pages(name, animated):
    document = open_document(greys(3, name), budget())
    assert (document.numbers, document.animated) == ((1,), animated)
    assert np.asarray(document.render(1)).max() < 3


@pytest.mark.parametrize("name", ["EPS", "ICO", "TGA", "PCX"])
def test_other_formats_are_refused(name):
    with pytest.raises(MediaError, match="supported format"):
        render(encode(picture(), name))


@pytest.mark.parametrize("name", IMAGE_FORMATS)
def test_pixel_limit_is_checked_on_opening(name):
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_IMAGE_PIXELS"):
        open_document(encode(picture(), name), budget(max_image_pixels=96 * 64 - 1))


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "HEIF"])
def test_pillows_own_limit_neither_applies_nor_changes(name, monkeypatch):
    data = encode(picture(), name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert (render(data).size, Image.MAX_IMAGE_PIXELS) == ((96, 64), 10)


def test_refused_images_leave_the_pixel_budget_to_the_others():
    shared, data = budget(max_request_pixels=10_000), encode(picture(), "BMP")
    with pytest.raises(MediaError):
        open_document(data[:-500], shared).render(1)
    open_document(data, shared)
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_REQUEST_PIXELS"):
        open_document(data, shared)
    assert open_document(Image.new("L", (10, 10)), shared).numbers == (1,)


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_a_huge_image_comes_back_smaller_where_that_is_enough(mode):
    exif = Image.Exif()
    exif[274] = 6
    small = picture().convert("L").point(lambda value: 255 * (value > 100)).convert(mode)
    data = encode(small.resize((7200, 4800), Image.Resampling.NEAREST), "PNG", exif=exif, compress_level=1)
    page = open_document(data, budget()).render(1, 6000)
    assert (
        page.size == (192, 288)
        and distance(page.reduce(3), small.convert("RGB").rotate(-90, expand=True)) < 1
    )

"""Shape and colour as a viewer shows them; or, for existing vectors, as before and with a warning."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from mmhandlers.media import proportions
from mmhandlers.media.bitmaps import decode_bitmap
from mmhandlers.media.pixels import upright_rgb
from mmhandlers.media.sniff import image_format
from mmhandlers.media.video import open_video
from tests.media.colours import (
    BT2020,
    P3,
    PHOTO,
    PROPHOTO,
    SRGB,
    film,
    hlg,
    ink_profile,
    light,
    pq,
    profile,
    srgb_curve,
    stored,
)
from tests.media.files import budget, distance, encode, picture

SETTING = "MMHANDLERS_EMBED_AS_VIEWED"
WIDE = stored(light(PROPHOTO) ** (1 / 1.8))
GREYS = PHOTO.convert("L")


def read(data, as_viewed=True):
    return decode_bitmap(data, budget(), as_viewed=as_viewed)


def from_host(data):
    """The stock host opens a raw upload itself."""
    return upright_rgb(Image.open(io.BytesIO(data)).convert("RGB"), borrowed=True)


def check_both_readings(data, true, cause, within=3):
    """The old reading is Pillow's, over white."""
    new, old = read(data), read(data, as_viewed=False)
    assert distance(new.image, true.convert("RGB")) <= within and not new.warnings
    (warning,) = old.warnings
    assert cause in warning and SETTING in warning
    if image_format(data) != "HEIF":
        plain = Image.open(io.BytesIO(data)).convert("RGBA")
        white = Image.new("RGB", plain.size, "white")
        white.paste(plain, mask=plain)
        assert distance(old.image, white) == 0


def chunks(**contents):
    info = PngInfo()
    for name, values in contents.items():
        info.add(
            name.encode(), values if isinstance(values, bytes) else struct.pack(f">{len(values)}I", *values)
        )
    return info


@pytest.mark.parametrize("name", ["TIFF", "PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(
    ("size", "dpi"), [((96, 32), (200, 100)), ((48, 64), (204, 408)), ((96, 16), (400, 100))]
)
def test_unequal_dpi_gives_true_proportions(name, size, dpi):
    data = encode(picture().resize(size), name, dpi=dpi)
    check_both_readings(data, picture(), "not square", within=12)
    assert from_host(data).image.size == (96, 64)


@pytest.mark.parametrize("name", ["TIFF", "JPEG"])
def test_unequal_dpi_in_a_turned_image(name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode(picture().resize((96, 32)), name, dpi=(200, 100), exif=exif)
    assert distance(read(data).image, picture().rotate(-90, expand=True)) < 8


def test_a_fax_in_dots_per_centimetre_and_a_fine_one():
    page = Image.new("1", (1728, 1143))
    metric = encode(page, "TIFF", compression="group3", resolution_unit=3, x_resolution=80, y_resolution=38.5)
    assert read(metric).image.size == (1728, 2375)
    fine = encode(page, "TIFF", compression="group4", dpi=(204, 196))
    assert read(fine).image.size == (1728, 1190)
    assert not read(fine, as_viewed=False).warnings


@pytest.mark.parametrize(
    "dpi", [(0, 0), (1, 2), (300, 1), (300, 72), (72, 96), (96, 95), (65535, 30000), (1200, 100)]
)
@pytest.mark.parametrize("name", ["TIFF", "PNG", "JPEG"])
def test_dpi_that_is_not_credible_changes_nothing(name, dpi):
    data = encode(picture(), name, dpi=dpi)
    assert read(data).image.size == (96, 64)
    assert not read(data, as_viewed=False).warnings


def test_a_fax_that_was_corrected_but_kept_its_tags_is_not_stretched_again():
    assert read(encode(Image.new("1", (173, 238)), "TIFF", dpi=(204, 98))).image.size == (173, 238)


def test_a_huge_image_shrinks_to_its_proportions(monkeypatch):
    monkeypatch.setattr(proportions, "STRETCHED_PIXELS", 10_000)
    assert read(encode(picture(), "PNG", dpi=(200, 100))).image.size == (48, 64)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(("primaries", "gamma"), [(PROPHOTO, 1.8), (SRGB, 1)], ids=["wide", "linear"])
def test_profiles_are_applied(name, primaries, gamma):
    image = stored(light(primaries) ** (1 / gamma))
    data = encode(
        image, name, icc_profile=profile(primaries, gamma), **({} if name == "TIFF" else {"quality": 95})
    )
    check_both_readings(data, PHOTO, "not in sRGB", within=4)
    if name != "HEIF":
        assert distance(from_host(data).image, PHOTO) < 4


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_a_profile_beside_a_palette_or_transparency(mode):
    image, true = WIDE.quantize() if mode == "P" else WIDE.convert(mode), PHOTO.copy()
    if mode == "RGBA":
        image.paste((0, 0, 0, 0), (0, 0, 32, 32))
        true.paste("white", (0, 0, 32, 32))
    check_both_readings(encode(image, "PNG", icc_profile=profile(PROPHOTO, 1.8)), true, "not in sRGB")


@pytest.mark.parametrize("name", ["PNG", "JPEG", "TIFF"])
def test_a_grey_profile(name):
    data = encode(stored(light(image=GREYS)), name, icc_profile=profile(None, 1))
    check_both_readings(data, GREYS, "not in sRGB")
    assert distance(from_host(data).image, GREYS.convert("RGB")) < 3


def test_a_grey_profile_in_16_bits():
    deep = Image.fromarray((light(image=GREYS) * 65535).astype("<u2"))
    assert distance(read(encode(deep, "PNG", icc_profile=profile(None, 1))).image, GREYS.convert("RGB")) < 2


def test_inks_go_by_their_profile_in_both_readings_and_its_loss_is_warned_of():
    data = encode(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "TIFF", icc_profile=ink_profile())
    new, old = read(data), read(data, as_viewed=False)
    assert np.ptp(np.asarray(new.image)) < 3  # this press has no colour
    assert distance(new.image, old.image) == 0 and not new.warnings + old.warnings
    assert "CMYK" in from_host(data).warnings[0]


@pytest.mark.parametrize(
    ("image", "tags"),
    [
        (stored(light()), {"gAMA": [100_000]}),
        (WIDE, {"gAMA": [55_556], "cHRM": [34570, 35850, 73470, 26530, 15960, 84040, 3660, 10]}),
        (stored(srgb_curve(light(BT2020))), {"cICP": bytes([9, 13, 0, 1])}),
        (stored(pq(light(BT2020))), {"cICP": bytes([9, 16, 0, 1]), "gAMA": [100_000]}),
    ],
    ids=["gamma", "chromaticity", "codes", "HDR"],
)
def test_a_pngs_own_ways_to_name_its_colours(image, tags):
    check_both_readings(encode(image, "PNG", pnginfo=chunks(**tags)), PHOTO, "not in sRGB")


@pytest.mark.parametrize("name", ["HEIF", "AVIF"])
@pytest.mark.parametrize(("curve", "code"), [(srgb_curve, 13), (pq, 16), (hlg, 18)])
def test_colour_codes_of_heif_and_avif(name, curve, code):
    codes = {"color_primaries": 9, "transfer_characteristics": code} if name == "HEIF" else {}
    data = encode(stored(curve(light(BT2020))), name, quality=95, **codes)
    data = data.replace(b"nclx\0\1\0\x0d", b"nclx\0\x09\0" + bytes([code]))
    check_both_readings(data, PHOTO, "not in sRGB", within=5)


@pytest.mark.parametrize(
    "options",
    [
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
        {"icc_profile": profile(PROPHOTO, 1.8)[:200]},
        {"icc_profile": profile(None, 1)},
        {"icc_profile": ink_profile()},
        {"pnginfo": chunks(gAMA=[45_455], cHRM=[31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000])},
        {"pnginfo": chunks(gAMA=[100_000], sRGB=b"\0")},
        {"pnginfo": chunks(gAMA=[0], cHRM=[0] * 8)},
        {"pnginfo": chunks(cICP=bytes([1, 13, 0, 1])), "icc_profile": profile(SRGB, 1)},
    ],
)
def test_srgb_and_descriptions_that_do_not_fit_leave_every_pixel(options):
    for as_viewed in (True, False):
        decoded = read(encode(PHOTO, "PNG", **options), as_viewed)
        assert (decoded.image.tobytes(), decoded.warnings) == (PHOTO.tobytes(), ())


def test_a_phones_gamut_is_converted_but_too_near_for_a_warning():
    soft = Image.blend(PHOTO, GREYS.convert("RGB"), 0.5)
    data = encode(stored(light(P3, soft) ** (1 / 2.2)), "PNG", icc_profile=profile(P3, 2.2))
    old = read(data, as_viewed=False)
    assert distance(read(data).image, soft) < 1 < distance(old.image, soft) and not old.warnings


def drawn(*marks, size=(400, 200), ground=(0, 0, 0, 0)):
    """A mark is a colour, and a box to fill or the place of some words."""
    image = Image.new("RGBA", size, ground)
    for colour, where in marks:
        if len(where) == 4:
            ImageDraw.Draw(image).rounded_rectangle(where, 20, colour)
        else:
            ImageDraw.Draw(image).text(where, "Oak shelves", colour, ImageFont.load_default(28))
    return image


def over(backdrop, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, backdrop), image)


@pytest.mark.parametrize(
    ("image", "backdrop"),
    [
        (drawn(("white", (20, 20))), "black"),
        (drawn(("white", (20, 20)), ground=(255, 255, 255, 0)), "black"),
        (drawn(("#ddd", (20, 20))), "black"),
        (drawn(("#ffffaa", (20, 20))), "black"),
        (drawn(("#ffffff60", (20, 20))), "black"),
        (drawn(("white", (900, 900)), size=(2000, 1500)), "black"),
        (drawn(("white", (50, 50, 150, 150))), "black"),
        (drawn(("red", (10, 10, 190, 190)), ("white", (220, 80))), "black"),
        (drawn(("black", (20, 20)), ("white", (20, 120))), "gray"),
    ],
    ids=["white", "alpha alone", "grey", "pale", "faint", "small", "solid", "logo", "with black"],
)
def test_light_content_gets_a_backdrop_that_shows_it(image, backdrop):
    check_both_readings(encode(image, "PNG"), over(backdrop, image), "transparent", within=0.1)


@pytest.mark.parametrize(
    ("name", "mode"), [("PNG", "LA"), ("PNG", "P"), ("GIF", "RGBA"), ("WEBP", "RGBA"), ("TIFF", "RGBA")]
)
def test_light_content_in_other_forms(name, mode):
    image = drawn(("white", (20, 20)))
    check_both_readings(encode(image.convert(mode), name), over("black", image), "transparent", within=2)


def shaded_white_thing():
    image = Image.linear_gradient("L").resize((400, 200)).point(lambda value: 255 - value // 4).convert("RGB")
    image.putalpha(drawn(("white", (40, 20, 360, 180))).getchannel("A"))
    return image


@pytest.mark.parametrize(
    "image",
    [
        drawn(),
        drawn(("black", (20, 20))),
        drawn(("blue", (10, 10, 390, 190)), ("white", (40, 80))),
        drawn(("white", (10, 10, 390, 190)), ("black", (40, 80))),
        drawn(("white", (20, 20)), ground="white"),
        shaded_white_thing(),
    ],
    ids=["empty", "black", "a button", "a card", "opaque", "a white product"],
)
def test_what_shows_on_white_stays_on_white(image):
    for as_viewed in (True, False):
        decoded = read(encode(image, "PNG"), as_viewed)
        assert distance(decoded.image, over("white", image).convert("RGB")) < 0.1 and not decoded.warnings


def watch(data, as_viewed=True):
    video = open_video(data, budget(), as_viewed)
    return next(video.frames([1])), video.warnings


@pytest.mark.parametrize(("name", "codec"), [("mp4", "libx264"), ("mov", "libx265"), ("matroska", "libx265")])
@pytest.mark.parametrize(
    ("curve", "code", "cause"), [(pq, 16, "HDR"), (hlg, 18, "HDR"), (srgb_curve, 14, "sRGB")]
)
def test_hdr_and_wide_gamut_video(name, codec, curve, code, cause):
    signal = curve(light(BT2020))
    data = film(signal, 9, code, name, codec)
    frame, warnings = watch(data)
    assert distance(frame, PHOTO) < 5 and not warnings
    frame, (warning,) = watch(data, as_viewed=False)
    assert distance(frame, stored(signal)) < 3 and cause in warning and SETTING in warning


def test_highlights_keep_their_order_and_paper_looks_white():
    nits = np.array([100, 203, 300, 500, 2000]).repeat(16)
    frame, _ = watch(film(pq(np.ones((16, 1, 3)) * nits[:, None] / 203), 9, 16))
    levels = np.asarray(frame.convert("L"), int)[8, 8::16]
    assert (np.diff(levels) > 0).all() and levels[1] > 230


def test_a_light_animation_on_a_transparent_ground():
    first, second = drawn(("white", (20, 20))), drawn(("white", (20, 90)))
    data = encode(first, "GIF", save_all=True, append_images=[second], disposal=2, duration=100)
    assert distance(watch(data)[0], over("black", second).convert("RGB")) < 2
    assert "transparent" in watch(data, as_viewed=False)[1][0]


def test_what_a_video_holds_beyond_our_reading_is_warned_of():
    signal = srgb_curve(light())
    assert "2 video tracks" in watch(film(signal, 1, 1, tracks=2))[1][0]
    plain = film(signal, 2, 2, codec="libx265")
    assert not watch(plain)[1]
    assert "Dolby Vision" in watch(plain.replace(b"hev1\0", b"dvhe\0"))[1][0]


def test_real_files_raise_no_warning(samples, truth):
    for name, facts in truth.items():
        data = (samples / name).read_bytes()
        for as_viewed in (True, False):
            if facts["kind"] == "image":
                is_linear = name == "palette_alpha_toucan.png"  # its gamma is 1, so it looks far lighter
                assert bool(read(data, as_viewed).warnings) == (is_linear and not as_viewed), name
            elif facts["kind"] == "video":
                assert not watch(data, as_viewed)[1], name

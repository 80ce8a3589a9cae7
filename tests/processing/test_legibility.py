"""The reply says when the model could not see what a person would."""

import pytest
from PIL import Image

from tests.inputs import b64, document, picture, saved
from tests.media.pdfs import not_embedded, pdf, receipt, typed

LETTER = pdf(typed("Total 386.20", top=700, points=10), b"", size=(612, 792))
SCAN = document([Image.new("L", (1240, 1754), grey) for grey in (250, 240)], compression="tiff_lzw")
LOST = not_embedded("\u0a21\u0a22\u0a23\u0a24", b"Identity", b"Identity-H")


def warnings(answer, data, **options):
    reply = answer({"image": b64(data), "prompt": "Read.", "max_tokens": 1, **options})
    found = (reply[0] if isinstance(reply, list) else reply).get("warnings", ())
    return [each for each in found if "max_new_tokens" not in each]


@pytest.mark.parametrize("build", ["qwen2_vl", "glm_ocr", "qwen3_vl_embedding"])
@pytest.mark.parametrize(("data", "pages"), [(LETTER, [1]), (SCAN, [1, 2])], ids=["pdf", "tiff"])
def test_a_page_that_is_shrunk_past_reading_is_named(handler, build, data, pages):
    for _ in range(2):  # the second time from the cache
        found = warnings(handler(build), data, max_pixels=50_000)
        assert [each.partition(" reached the model")[0] for each in found] == [
            f"Page {n} of image" for n in pages
        ]
    assert warnings(handler(build), data, max_pixels=300_000) == []


@pytest.mark.parametrize("build", ["gemma3", "llava", "smolvlm", "projector"])
def test_so_is_one_that_the_processor_shrinks(handler, build):
    assert "too small for text" in warnings(handler(build), receipt())[0]


def test_a_long_image_is_warned_of_and_a_photo_is_not(handler):
    answer = handler("qwen3_vl_embedding")
    assert "too small for text" in warnings(answer, saved(picture(0, (690, 15_420)), "JPEG"))[0]
    for size in [(4000, 3000), (3000, 1000), (600, 40)]:
        assert warnings(answer, saved(picture(0, size), "JPEG")) == []


@pytest.mark.parametrize("build", ["qwen2_vl", "glm_ocr", "qwen3_vl_embedding", "clip", "projector"])
def test_what_a_decoder_lost_reaches_the_reply(handler, build):
    assert warnings(handler(build), LOST)[0].startswith("Page 1 of image has text in a font")

import json

import pytest
from PIL import Image

from tests.inputs import content_of, one_request, picture, saved
from tests.spy import assert_same_inputs, inputs_for

VISUAL = [
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "glm_ocr",
    "idefics3",
    "gemma4",
    "qwen3_vl_embedding",
    "clip",
    "projector",
]
BUILDS = [*VISUAL, "qwen2_audio"]


def asking(image):
    return {"image": image, "text": "What?", "max_new_tokens": 1, "details": True}


@pytest.mark.parametrize("build", BUILDS)
def test_a_batch_gives_the_single_results_and_a_bad_item_spoils_no_other(handler, build):
    items = [one_request(build, seed) for seed in range(4)]
    singles = [content_of(handler(build)({"inputs": item})) for item in items]
    bad = {key: "AAAA" if key.startswith(("image", "audio")) else value for key, value in items[0].items()}
    first, failed, *rest = replies = handler(build)({"inputs": [items[0], bad, *items[1:]]})
    assert list(failed) == ["error"]
    assert [content_of(reply) for reply in (first, *rest)] == [
        pytest.approx(single, abs=2e-5) for single in singles
    ]
    assert json.loads(json.dumps(replies, allow_nan=False)) == replies


@pytest.mark.parametrize("build", BUILDS)
def test_different_media_give_different_results(handler, build):
    results = {str(content_of(handler(build)(one_request(build, seed)))) for seed in (0, 3, 6)}
    assert len(results) == 3


@pytest.mark.parametrize("build", VISUAL)
@pytest.mark.parametrize("size", [(1, 1), (3000, 10), (2, 4000), (332, 27)])
@pytest.mark.parametrize("max_pixels", [None, 1, 5000])
def test_strips_and_specks_are_answered(handler, build, size, max_pixels):
    assert content_of(handler(build)(asking(picture(0, size)) | {"max_pixels": max_pixels}))


@pytest.mark.parametrize("build", VISUAL)
def test_a_sideways_transparent_image_reaches_every_model_upright_on_white(handler, build):
    upright = picture()
    upright.paste("white", (0, 0, 50, 50))
    stored = upright.convert("RGBA")
    stored.paste((0, 0, 0, 0), (0, 0, 50, 50))
    exif = Image.Exif()
    exif[274] = 6
    file = saved(stored.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert_same_inputs(inputs_for(handler(build), asking(file)), inputs_for(handler(build), asking(upright)))


@pytest.mark.parametrize("build", [name for name in VISUAL if name not in ("gemma4", "clip")])
@pytest.mark.parametrize("cap", [9000, 21_000])
def test_max_pixels_caps_what_the_network_is_given(handler, build, cap):
    def pixels(handler, **options):
        values = inputs_for(handler, asking(picture(0, (700, 700))) | options)["pixel_values"]
        return values.numel() // (3 if values.ndim > 2 else 6)  # patches hold each pixel as two frames

    assert cap / 3 < pixels(handler(build), max_pixels=cap) <= cap
    assert pixels(handler(build, max_pixels=9000), max_pixels=cap) == pixels(handler(build), max_pixels=cap)
    assert pixels(handler(build, max_pixels=9000)) <= 9000 < pixels(handler(build))

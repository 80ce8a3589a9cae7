from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mmhandlers.tasks import Picture
from tests.inputs import b64, content_of, document, picture
from tests.pipeline.scripted import NAME, ask, pictures, script

PAGE = picture(3, (200, 100))
CLOCKWISE = Image.Transpose.ROTATE_270


@pytest.mark.parametrize(
    ("change", "image"),
    [
        (lambda page: page.crop(0.14, 0.07, 0.55, 0.28), PAGE.crop((28, 7, 110, 28))),
        (lambda page: page.crop(0.999, 0.5, 1, 0.5000000001), PAGE.crop((199, 50, 200, 51))),
        (lambda page: page.turn(90), PAGE.transpose(CLOCKWISE)),
        (lambda page: page.turn(-180), PAGE.transpose(Image.Transpose.ROTATE_180)),
        (lambda page: page.turn(360), PAGE),
        (lambda page: page.turn(90).crop(0, 0, 1, 0.5), PAGE.crop((0, 0, 100, 100)).transpose(CLOCKWISE)),
    ],
)
def test_the_pixels(change, image):
    np.testing.assert_array_equal(change(Picture.of(PAGE)).render(None), image)


@pytest.mark.parametrize("box", [(0, 0, 2, 1), (0.5, 0, 0.5, 1), (0, 1, 1, 0), (0, 0, float("nan"), 1)])
def test_a_bad_box_or_angle_is_refused(box):
    with pytest.raises(ValueError, match="fractions from 0 to 1"):
        Picture.of(PAGE).crop(*box)
    with pytest.raises(ValueError, match="multiple of 90"):
        Picture.of(PAGE).turn(45)


def test_crops_are_lazy_and_share_one_rendering_of_the_last_few_pages():
    drawn = []
    pages = [Picture(lambda _, n=number: drawn.append(n) or PAGE, "image") for number in range(9)]
    crops = [page.crop(0, top, 1, 1).turn(90) for page in pages for top in (0, 0.5)]
    assert drawn == []
    for crop in [*crops, crops[0]]:
        crop.render(None)
    assert drawn == [*range(9), 0]


def test_no_picture_is_served_from_the_cache_of_another(handler, monkeypatch):
    def run(item):
        (page,) = pictures(item)
        others = [page.crop(0, 0, 0.5, 1), page.crop(0.5, 0, 1, 1), page.turn(90), page.turn(180)]
        texts = []
        for each in [page, *others, replace(page, render=lambda _: picture(7)), page]:
            texts.append((yield [ask(each, "What?", tokens=12)])[0].text)
        return {"texts": texts}

    script(monkeypatch, run)
    halves = [PAGE.crop((left, 0, left + 100, 100)) for left in (0, 100)]
    images = [PAGE, *halves, PAGE.transpose(CLOCKWISE), PAGE.rotate(180), picture(7), PAGE]
    body = {"prompt": "What?", "temperature": 0, "max_new_tokens": 12}
    expected = [content_of(handler("qwen2_vl")(body | {"image": image})) for image in images]
    assert len(set(expected)) == 6
    assert handler("qwen2_vl", task=NAME, batch_size=4)({"image": b64(PAGE)})["texts"] == expected


def test_a_crop_of_a_pdf_page_gets_the_whole_budget_of_pixels(handler, monkeypatch):
    def run(item):
        (page,) = pictures(item)
        results = yield [ask(each, "What?", tokens=1) for each in (page, page.crop(0, 0, 0.25, 0.25))]
        return {"tokens": [result.prompt_tokens for result in results]}

    script(monkeypatch, run)
    body = {"image": b64(document([picture(0, (400, 400))], "PDF")), "max_pixels": 224 * 224}
    whole, crop = handler("qwen2_vl", task=NAME, batch_size=4)(body)["tokens"]
    assert whole == crop > 64

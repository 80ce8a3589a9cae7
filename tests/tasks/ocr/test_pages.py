import gc
import itertools
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from mmhandlers.errors import DeadlineError
from mmhandlers.media import ink
from tests.inputs import document, picture
from tests.media import pdfs
from tests.tasks.ocr.scripted import OPENING, letter, prose, scan, shown


def lean(image):
    lines = ink.lines_in(ink.ink_of(image))
    return sum(line.lean for line in lines) / max(len(lines), 5)


def reads_only_upright(job):
    """Like a real model, it makes up other letters each time that it cannot read."""
    image = shown(job)
    rng = random.Random(image.tobytes())
    return OPENING if lean(image) > 0.1 else "".join(rng.choices("abcdefghijklmnop ", k=60))


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_text_layer_tells_the_turn(read, turn):
    reply = read(letter(page=b"/Rotate %d" % turn), blocks=True, doctags=True)
    (page,), (upright,) = reply["pages"], read(letter(), blocks=True, doctags=True)["pages"]
    assert (page["rotation"], page["text"]) == (-turn % 360, upright["text"])
    drawn = np.asarray(scan(letter(page=b"/Rotate %d" % turn)).convert("L")).copy()
    for block in page["blocks"]:
        left, top, right, bottom = (round(side * len(drawn)) for side in block["box"])
        drawn[top - 3 : bottom + 3, left - 3 : right + 3] = 255
    assert drawn.min() == 255


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_scan_is_turned_upright(read, turn):
    upright = scan(prose())
    reply = read(upright.rotate(turn), reads_only_upright)
    assert (reply["generated_text"], reply.get("rotation", 0)) == (OPENING, turn)
    assert shown(read.jobs[-1]).tobytes() == upright.tobytes()
    assert (len(read.jobs) == 1) == (turn == 0)


def test_the_model_overrules_the_ink(read):
    """As it must for a script whose letters mostly reach down."""

    def reads_greek_any_way_round(job):
        return "Η σύμβαση τίθεται σε ισχύ από την ημέρα"  # noqa: RUF001

    assert "rotation" not in read(scan(prose()).rotate(180), reads_greek_any_way_round)
    assert read(scan(prose()).rotate(180), lambda _: OPENING)["rotation"] == 180


def test_an_angle_is_obeyed(read):
    image = picture(1, (200, 100))
    for options in ({"rotate": "90"}, {"rotate": -270, "prompt": "What?"}):
        assert read(image, "x", **options)["rotation"] == 90
        assert shown(read.jobs[0]).tobytes() == image.rotate(-90, expand=True).tobytes()
    assert "rotation" not in read(scan(prose()).rotate(180), "x", rotate=0)
    for wrong in (45, "left", True):
        assert "Invalid rotate: should be" in read(image, rotate=wrong)["error"]


def test_the_pages_of_a_schema_are_turned_too(read):
    pytest.importorskip("llguidance")
    read(letter(page=b"/Rotate 90"), "{}", schema={"type": "object"})
    assert lean(shown(read.jobs[0])) > 0.1


def test_a_blank_page_costs_no_call(read):
    white = Image.new("RGB", (600, 800), "white")
    assert (read(white), read.jobs) == ({"generated_text": ""}, [])
    assert (read(pdfs.pdf(b""))["generated_text"], read.jobs) == ("", [])
    faint = Image.blend(scan(prose()), white.resize((1000, 1000)), 0.94).filter(ImageFilter.GaussianBlur(1.5))
    assert "Page 1 looks blank" in read(faint)["warnings"][0] and not read.jobs


@pytest.mark.parametrize("colour", ["black", (200, 200, 200), (255, 255, 120)])
def test_a_page_with_one_digit_is_not_blank(read, colour):
    page = Image.new("RGB", (1700, 2200), "white")
    ImageDraw.Draw(page).text((800, 2000), "1", colour, font_size=28)
    assert read(page, "1") == {"generated_text": "1"}


def test_a_page_that_is_white_for_lack_of_a_font_says_so(read):
    assert "does not embed" in read(pdfs.not_embedded("\ua000\ua001\ua002\ua003"))["warnings"][0]


def test_one_tile_is_too_few(handler):
    ocr = handler("idefics3", task="ocr")
    tile = ocr._service.task.model.sizer.tile
    for tiles, is_warned in ((1, True), (5, False)):
        (reply,) = ocr({"image": scan(prose()), "max_pixels": tiles * tile**2, "max_new_tokens": 1})
        assert any("misreads clean pages" in warning for warning in reply["warnings"]) == is_warned


@pytest.mark.parametrize(("late", "remaining"), [({2, 3}, "3-4"), ({0}, "1-1")])
def test_the_remaining_images_of_a_list_can_be_asked_for(read, late, remaining):
    images = [picture(seed, (100 + seed, 100)) for seed in range(4)]

    def name(job):
        return str(shown(job).width - 100)

    reply = read(images, lambda job: DeadlineError("Late.") if int(name(job)) in late else name(job))
    assert reply["remaining_pages"] == remaining
    rest = read(images, name, pages=remaining)["pages"]
    assert [(page["page"], page["text"]) for page in rest] == [(n + 1, str(n)) for n in sorted(late)]
    assert len(read(images, name, pages="1")["pages"]) == 4
    assert "there is no page 5" in read(images, name, pages="5")["error"]


def test_several_documents_are_named_where_time_ran_out(read):
    files, count = [document([picture(n), picture(n + 1)]) for n in (0, 2)], itertools.count()
    reply = read(files, lambda job: DeadlineError("Late.") if next(count) else "x")
    assert """image[0] with 'pages': "2"; image[1] with 'pages': "1-2".""" in reply["warnings"][0]


@pytest.mark.parametrize("pages", [20, 200])
def test_a_document_of_any_length_holds_few_pages_at_once(read, pages):
    size, most, count = (334, 167), [0], itertools.count()

    def answer(job):
        if next(count) % 16 == 0:
            held = [each for each in gc.get_objects() if type(each) is Image.Image and each.size == size]
            most[0] = max(most[0], len(held))
        return "Page"

    reply = read(pdfs.pdf(*[pdfs.typed("Page", top=50)] * pages, size=(120, 60)), answer)
    assert len(reply["pages"]) == pages and 0 < most[0] <= 8

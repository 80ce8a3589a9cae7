import base64
import io

import pytest
from PIL import Image

from tests.inputs import document, picture
from tests.tasks.ocr.scripted import (
    CLOSING,
    MIDDLE,
    OPENING,
    ROWS,
    letter,
    markdown,
    otsl,
    prompt_of,
    shown,
    tag,
)  # fmt: skip

PHOTO = picture(1, (400, 400))
PAGE = (
    tag("page_header", 4, 20, "Annual report")
    + tag("section_header_level_1", 40, 60, "Costs")
    + tag("picture", 80, 200, tag("caption", 200, 220, "A mill"))
    + tag("page_footer", 380, 396, "7")
)


def test_doctags_give_typed_blocks_and_figures(read):
    reply = read(PHOTO, PAGE, doctags=True, figures=True)
    (page,) = reply["pages"]
    assert reply["generated_text"] == read(PHOTO, PAGE, doctags=True)["generated_text"]
    assert (page["width"], page["height"]) == PHOTO.size
    assert [block["type"] for block in page["blocks"]] == ["header", "heading", "caption", "figure", "footer"]
    assert page["blocks"][1] == {
        "type": "heading",
        "text": "## Costs",
        "box": [0.088, 0.1, 0.962, 0.15],
        "source": "model",
    }
    figure = Image.open(io.BytesIO(base64.b64decode(page["blocks"][3]["image"].partition(",")[2])))
    assert figure.size == (350, 120)


def test_headers_and_footers_can_be_left_out(read):
    reply = read(PHOTO, PAGE, doctags=True, headers=False, footers=False)
    assert reply == {"generated_text": "## Costs\n\nA mill\n\n<!-- image -->"}
    assert read(PHOTO, PAGE, doctags=True, headers=False)["generated_text"].endswith("7")


def test_a_model_that_tells_no_places_says_so(read):
    reply = read(PHOTO, f"# Costs\nPlain\n{markdown(ROWS)}\n\n$$a\n\nb$$\n\n```\nx\n\ny\n```", blocks=True)
    assert [block["type"] for block in reply["pages"][0]["blocks"]] == [
        "title",
        "text",
        "table",
        "formula",
        "code",
    ]
    assert "MMHANDLERS_LAYOUT_MODEL" in reply["warnings"][0]


def test_blocks_are_refused_where_they_would_mean_nothing(read):
    assert "Invalid blocks" in read(PHOTO, blocks=True, prompt="What?")["error"]
    assert "Invalid headers" in read(PHOTO, headers=False, markdown=False)["error"]


@pytest.mark.parametrize(
    ("second", "is_joined"),
    [
        (tag("otsl", 40, 90, otsl([ROWS[0], ROWS[2]])), True),
        (tag("page_header", 4, 20, "Head") + tag("otsl", 40, 90, otsl(ROWS[2:])), True),
        (tag("otsl", 40, 90, tag("caption", 20, 30, "Table 1 (continued)") + otsl(ROWS[2:])), True),
        (tag("otsl", 40, 90, tag("caption", 20, 30, "Table 2") + otsl(ROWS[2:])), False),
        (tag("text", 20, 30, "Acme Ltd, Suite 400") + tag("otsl", 40, 90, otsl(ROWS[2:])), False),
        (tag("otsl", 40, 90, otsl([ROWS[2][:2]])), False),
    ],
)
def test_a_table_that_goes_on_is_joined(read, second, is_joined):
    first = tag("otsl", 300, 370, otsl(ROWS[:2])) + tag("page_footer", 380, 396, "1")
    reply = read(document([PHOTO] * 2), first, second, doctags=True, join_tables=True)
    assert reply["generated_text"].startswith(f"{markdown(ROWS if is_joined else ROWS[:2])}\n\n1")
    assert reply["generated_text"].count("Brass") == 1 and "Brass" in reply["pages"][1]["text"]


def test_a_row_of_data_is_never_taken_for_a_repeated_header(read):
    table = markdown(ROWS[1:])
    assert read(document([PHOTO] * 2), table, table, join_tables=True)["generated_text"].count("84.50") == 2


def test_html_tables_are_joined_with_their_merged_cells(read):
    head = '<tr><td colspan="2">Costs</td></tr>'
    tables = [f"<table>{head}<tr><td>{n}</td><td>x</td></tr></table>" for n in (1, 2)]
    assert read(document([PHOTO] * 2), *tables, join_tables=True)["generated_text"] == (
        f"<table>{head}<tr><td>1</td><td>x</td></tr><tr><td>2</td><td>x</td></tr></table>"
    )


def band(number):
    return (0.1, number / 10, 0.9, number / 10 + 0.08)


def test_regions_are_read_with_their_prompts_and_joined_in_order(read):
    written = {
        "doc_title": "Costs",
        "text": "3.14 is $5 and $10\n• one\n```\ncode",
        "table": "<table><tr><td>1</td></tr></table>",
        "display_formula": "$$a=b$$",
        "formula_number": "(2)",
        "footnote": "A note",
        "number": "7",
    }
    regions = [(label, band(n)) for n, label in enumerate(written)]
    reply = read(PHOTO, *written.values(), regions=[*regions, ("image", band(8))], blocks=True)
    assert reply["generated_text"].split("\n\n") == [
        "# Costs", "3.14 is $5 and $10\n- one\n```\ncode\n```", written["table"], "$$\na=b \\tag{2}\n$$",
        "A note", "7", "<!-- image -->",
    ]  # fmt: skip
    assert [prompt_of(job).split()[0] for job in read.jobs[1:4]] == ["Text", "Table", "Formula"]
    assert shown(read.jobs[1]).tobytes() == PHOTO.crop((40, 40, 360, 72)).tobytes()
    assert reply["pages"][0]["blocks"][0]["box"] == [0.1, 0, 0.9, 0.08] and "warnings" not in reply


def test_doubtful_and_nested_regions_are_dropped(read):
    regions = [
        ("image", (0, 0, 1, 1)),
        ("text", band(1)),
        ("text", (0.1, 0.1, 0.95, 0.19), 0.6),
        ("inline_formula", (0.2, 0.11, 0.3, 0.15)),
        ("text", band(3), 0.25),
        ("reference", (0, 0.5, 1, 0.8)),
        ("reference_content", band(6), 0.35),
    ]
    assert read(PHOTO, "one", "two", "three", regions=regions)["generated_text"] == "one\n\ntwo"


@pytest.mark.parametrize(
    ("regions", "options"), [([], {}), ([("image", band(1))], {}), ([("text", band(1))], {"layout": False})]
)
def test_without_regions_the_whole_page_is_read(read, regions, options):
    assert read(PHOTO, "all", regions=regions, **options) == {"generated_text": "all"}
    assert shown(read.jobs[0]).size == PHOTO.size


def test_what_the_layout_model_missed_is_repaired(read):
    regions = [("text", (0.08, top, 0.95, top + 0.04)) for top in (0.22, 0.52)]
    reply = read(letter(), OPENING, CLOSING, MIDDLE, regions=regions)
    assert reply["generated_text"] == f"{OPENING}\n\n{MIDDLE}\n\n{CLOSING}"
    assert [job.draft for job in read.jobs] == [OPENING, CLOSING, MIDDLE]


def test_the_layout_models_architecture_runs(handler, tiny):
    ocr = handler("glm_ocr", layout_model=str(tiny("pp_doclayout_v3")))
    (reply,) = ocr({"image": PHOTO, "blocks": True, "max_new_tokens": 2})
    boxes = [block["box"] for block in reply["pages"][0]["blocks"]]
    assert boxes and all(
        0 <= left < right <= 1 and 0 <= top < bottom <= 1 for left, top, right, bottom in boxes
    )
    assert [0, 0, 1, 1] not in boxes


@pytest.mark.cuda
def test_regions_are_the_same_on_a_gpu(handler, on_gpu, tiny):
    layout, body = str(tiny("pp_doclayout_v3")), {"image": PHOTO, "max_new_tokens": 4}
    assert on_gpu("glm_ocr", layout_model=layout)(body) == handler("glm_ocr", layout_model=layout)(body)

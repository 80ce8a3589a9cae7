import json

import pytest

from mmhandlers.errors import InferenceError
from tests.inputs import b64, document, picture, uri
from tests.server.live import file_part, pieces
from tests.tasks.ocr.scripted import CLOSING, MIDDLE, OPENING, ROWS, letter, markdown, otsl, scripted, tag
from tests.tasks.ocr.test_blocks import PAGE, PHOTO

PDF = {
    "type": "document_url",
    "document_url": f"data:application/pdf;base64,{b64(document([picture(n) for n in range(3)], 'PDF'))}",
}
IMAGE = {"type": "image_url", "image_url": {"url": uri(PHOTO)}}


@pytest.fixture
def process(live):
    client = pytest.importorskip("mistralai.client").Mistral(api_key="none", server_url=live("glm_ocr").url)
    return lambda **asked: client.ocr.process(model="mistral-ocr-latest", **asked)


def test_the_client_reads_a_pdf(process, handler):
    (own,) = handler("glm_ocr")({"image": PDF["document_url"]})
    for pages in ([0, 2], "0,2-2"):
        reply = process(document=PDF, pages=pages)
        assert [(page.index, page.markdown) for page in reply.pages] == [
            (n, own["pages"][n]["text"]) for n in (0, 2)
        ]
    assert (reply.usage_info.pages_processed, reply.pages[0].dimensions.width) == (2, 445)


def test_figures_tables_and_headers_are_taken_out(process, live):
    answer = PAGE + tag("otsl", 240, 300, otsl(ROWS))
    with scripted(live("glm_ocr").service, lambda _: answer, doctags=True):
        (page,) = process(
            document=IMAGE, include_image_base64=True, extract_header=True, table_format="html"
        ).pages
        (plain,) = process(document=IMAGE, image_min_size=200, include_blocks=False).pages
    assert page.markdown == "## Costs\n\nA mill\n\n![img-0.jpeg](img-0.jpeg)\n\n7\n\n[tbl-0.html](tbl-0.html)"
    assert (page.header, page.footer) == ("Annual report", None)
    assert (page.images[0].top_left_y, page.images[0].image_base64[:15]) == (80, "data:image/jpeg")
    assert page.tables[0].content.startswith("<table><tr><td>Item</td>")
    assert [block.type for block in page.blocks] == ["header", "title", "caption", "image", "footer", "table"]
    assert (plain.images, plain.blocks) == ([], None) and plain.markdown.endswith(markdown(ROWS))


def test_an_annotation_follows_its_schema(process):
    schema = {
        "type": "object",
        "properties": {"paid": {"const": True}},
        "required": ["paid"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "bill", "schema_definition": schema}}
    assert json.loads(process(document=IMAGE, document_annotation_format=wanted).document_annotation) == {
        "paid": True
    }


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({}, "Invalid document"),
        ({"document": {"type": "file", "file_id": "f"}}, "stores no files"),
        ({"document": {"document_url": b64(b"no document")}}, "Invalid document"),
        ({"document": PDF, "pages": [3]}, "there is no page 3. Choose 'pages' from 0 to 2"),
        ({"document": PDF, "pages": "a"}, "Invalid pages"),
        ({"document": PDF, "pages": []}, "Invalid pages"),
        ({"document": PDF, "pages": [-1]}, "Invalid pages"),
        ({"document": PDF, "confidence_scores_granularity": "word"}, "cannot honour"),
    ],
)
def test_bad_requests_are_named(live, body, said):
    response = live("glm_ocr").post("/v1/ocr", json=body)
    assert response.status_code == 400 and said in response.json()["error"]["message"]


def test_a_page_that_fails_is_never_left_out_in_silence(live):
    with scripted(live("glm_ocr").service, "one", InferenceError("No memory."), "three"):
        response = live("glm_ocr").post("/v1/ocr", json={"document": PDF})
    assert response.status_code == 400 and "Page 1 (from 0)" in response.text


def test_a_page_that_was_cut_says_so_in_its_text(process, live):
    with scripted(live("glm_ocr").service, ("one", "length")):
        assert "may be incomplete" in process(document=IMAGE).pages[0].markdown


def test_another_task_refuses_the_route(live):
    assert live("qwen2_vl").post("/v1/ocr", json={"document": PDF}).status_code == 400


def test_a_repaired_page_is_streamed_once_it_is_final(live):
    with scripted(live("glm_ocr").service, f"{OPENING}\n\n{CLOSING}"):
        sent = list(filter(None, pieces(live("glm_ocr").chat(file_part(letter()), stream=True))))
    assert sent == [f"{OPENING}\n\n{MIDDLE}\n\n{CLOSING}"]

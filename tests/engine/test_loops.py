from itertools import chain, cycle

import pytest

from mmhandlers.engine.answers import TextAnswer
from tests.inputs import picture

ROW = "| Tool A | 500 | $1.00 | $500.00 |\n"
HTML_ROW = "<tr><td></td><td></td><td></td></tr>"


@pytest.fixture
def read(handler, monkeypatch):
    """The reply when the model writes `text`, then repeats `for_ever` or ends."""
    ocr = handler("glm_ocr")
    model = ocr._service.engine.model

    def read(text, for_ever="", **options):
        opening, ending = (model.builder.tokenizer(part)["input_ids"] for part in (text, for_ever))
        tokens = chain(opening, cycle(ending or model.builder.stop_ids))

        def write(answer, _):
            while not answer.done:
                answer.accept_token(next(tokens))

        monkeypatch.setattr(TextAnswer, "accept", write)
        return ocr({"image": picture(), "details": True, **options})[0]

    return read


@pytest.mark.parametrize(
    "unit", [".", "Page 1\n", "The same line again.\nAnd its neighbour, at some length.\n", "| |\n"]
)
def test_a_looping_page_is_stopped_and_flagged(read, unit):
    reply = read("A title\n", unit)
    assert reply["finish_reason"] == "repetition"
    assert reply["usage"]["completion_tokens"] < 2100
    assert reply["generated_text"].startswith("A title\n")
    assert "repeating" in reply["warnings"][0]


@pytest.mark.parametrize(
    "page",
    [
        ROW * 50,
        HTML_ROW * 100,
        "0.00 0.00 0.00 0.00\n" * 50,
        "".join(f"{n} {ROW}" for n in range(200)),
        f"Contents {'.' * 120} 7\n",
    ],
    ids=["identical rows", "blank form", "rows as plain text", "numbered rows", "leader dots"],
)
def test_a_real_table_of_like_rows_is_left_whole(read, page):
    reply = read(page)
    assert (reply["generated_text"], reply["finish_reason"]) == (page, "stop")


def test_the_check_can_be_turned_off(read):
    assert read("", ".", stop_loops=False)["finish_reason"] == "length"

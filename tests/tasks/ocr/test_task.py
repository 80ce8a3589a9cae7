import io
from unittest import mock

import jsonschema
import pytest
from PIL import Image

from mmhandlers.engine.answers import TextAnswer
from mmhandlers.media.budget import Budget
from mmhandlers.processing.reading import doctags_to_markdown
from tests import recipes
from tests.inputs import b64, document, picture, saved, user
from tests.spy import assert_same_inputs, inputs_for, prompts_for, text_for

GLM = "glm_ocr"
PAGES = [picture(seed, (200, 280)) for seed in range(3)]


@pytest.mark.parametrize("size", [(333, 251), (1, 1), (3000, 20)])
def test_text_is_the_existing_recipes(handler, tiny, size):
    image = picture(1, size)
    assert_same_inputs(
        inputs_for(handler(GLM), b64(image)), recipes.image_inputs(tiny(GLM), image, "Text Recognition:")
    )
    expected = [{"generated_text": recipes.image_chat(tiny(GLM), image, "Text Recognition:")}]
    for inputs in (b64(image), image, {"image": b64(image), "prompt": None}):
        assert handler(GLM)({"inputs": inputs}) == expected


def test_existing_defaults(handler):
    (prompt,) = prompts_for(handler(GLM), {"inputs": PAGES[0]})
    sampling = prompt.sampling
    assert (sampling.max_new_tokens, sampling.temperature, sampling.repetition_penalty) == (8192, 0, 1)


def test_the_prompt_is_the_callers_or_the_models_own(handler):
    assert "Table Recognition:<|assistant|>" in text_for(
        handler(GLM), {"image": PAGES[0], "prompt": "Table Recognition:"}
    )
    assert "Text Recognition:" in text_for(handler(GLM), {"messages": [user({"image": PAGES[0]})]})
    assert "Transcribe all" in text_for(handler("qwen2_vl", task="ocr"), {"inputs": PAGES[0]})


@pytest.mark.parametrize(
    "image", ["%%%", b64(b"no image"), saved(PAGES[0], "JPEG")[:900]], ids=["text", "bytes", "cut"]
)
def test_an_undecodable_image_is_in_band(handler, image):
    (reply,) = handler(GLM)({"inputs": {"image": image}})
    assert reply["error"].startswith("Image decode failed")


@pytest.mark.parametrize(
    "body", [{"inputs": None}, {"inputs": {}}, {"inputs": 5}, {"inputs": []}, {"parameters": 1}]
)
def test_other_bad_input_is_in_band(handler, body):
    assert [list(reply) for reply in handler(GLM)(body)] == [["error"]]


def test_a_document_is_one_object_with_its_pages(handler):
    texts = [handler(GLM)({"inputs": page})[0]["generated_text"] for page in PAGES]
    pages = [{"page": n, "text": text, "finish_reason": "stop"} for n, text in enumerate(texts, start=1)]
    assert handler(GLM)({"inputs": b64(document(PAGES))}) == [
        {"generated_text": "\n\n".join(texts), "pages": pages}
    ]
    assert handler(GLM)({"inputs": document(PAGES), "parameters": {"pages": 3}})[0]["pages"] == pages[2:]
    assert [
        page["page"] for page in handler(GLM)({"inputs": document(PAGES, "PDF"), "pages": "1,3"})[0]["pages"]
    ] == [1, 3]


@pytest.mark.parametrize(
    ("mode", "prompt"), [("table", "Table Recognition:"), ("formula", "Formula Recognition:")]
)
def test_a_mode_is_the_models_own_prompt(handler, mode, prompt):
    assert f"{prompt}<|assistant|>" in text_for(handler(GLM), {"image": PAGES[0], "mode": mode})
    assert "Send only one" in handler(GLM)({"image": PAGES[0], "mode": mode, "prompt": "a"})[0]["error"]


def test_a_schema_extracts_one_object_from_all_pages(handler):
    line = {
        "type": "object",
        "properties": {"paid": {"type": "boolean"}},
        "required": ["paid"],
        "additionalProperties": False,
    }
    lines = {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 1, "maxItems": 2}
    schema = line | {"properties": {"lines": lines}, "required": ["lines"], "$defs": {"line": line}}
    body = {"image": document(PAGES), "schema": schema}
    prompt = text_for(handler(GLM), body)
    assert prompt.count("<|begin_of_image|>") == 3
    assert '请按下列JSON格式输出图中信息:{"lines":[{"paid":""}]}' in "".join(prompt.split())
    (reply,) = handler(GLM)(body)
    jsonschema.validate(reply["data"], schema)
    assert handler(GLM)(body | {"max_new_tokens": 2})[0].keys() == {"generated_text", "warnings"}


def test_a_page_that_fails_is_marked_and_the_others_are_kept(handler):
    file = bytearray(document(PAGES, compression="tiff_deflate"))
    with Image.open(io.BytesIO(file)) as image:
        image.seek(1)
        start = image.tag_v2[273][0]  # StripOffsets
    file[start : start + 50] = bytes(50)
    (reply,), (whole,) = handler(GLM)({"inputs": bytes(file)}), handler(GLM)({"inputs": document(PAGES)})
    assert reply["pages"][::2] == whole["pages"][::2]
    assert reply["pages"][1]["finish_reason"] == "error"
    assert "damaged" in reply["pages"][1]["error"]
    assert reply["warnings"] == ["Page 2 could not be read."]


def test_at_the_deadline_the_pages_done_come_with_the_range_that_remains(handler, monkeypatch):
    service = handler(GLM, batch_size=1)._service
    budget, finish = Budget(service.settings), TextAnswer._finish

    def run_out_of_time_after_one_page(row, *arguments):
        finish(row, *arguments)
        budget.deadline = 0

    monkeypatch.setattr(TextAnswer, "_finish", run_out_of_time_after_one_page)
    (reply,) = service.answer(service.read({"inputs": document(PAGES * 3), "pages": "1-4,7"}), budget)
    assert [page["page"] for page in reply["pages"]] == [1]
    assert reply["remaining_pages"] == "2-4,7"
    assert "2-4,7" in reply["warnings"][0]


def test_doctags_become_markdown():
    at = "<loc_1><loc_2><loc_30><loc_40>"
    table = f"<otsl>{at}<ched>Item<ched>Price<nl><fcel>Tool A<fcel>$1.00<nl></otsl>"
    heading = f"<section_header_level_1>{at}Bill</section_header_level_1>"
    page = f"<doctag>{heading}{table}<page_footer>{at}Page 7</page_footer></doctag>"
    assert doctags_to_markdown(page) == (
        "## Bill\n\n| Item | Price |\n| - | - |\n| Tool A | $1.00 |\n\nPage 7",
        True,
    )
    assert doctags_to_markdown(f"<doctag><text>{at}Cut sho") == ("Cut sho", True)
    assert doctags_to_markdown(f"{at}No tags") == ("No tags", True)
    assert doctags_to_markdown(f"<text>{at}Kept</text> stray")[1] is False
    assert doctags_to_markdown(f"<otsl>{at}<fcel><fcel><nl><ched></otsl>") == ("", False)


def test_only_a_temperature_makes_it_sample(handler):
    for options in ({"top_p": 1}, {"top_p": 0.9, "top_k": 40}):
        assert handler(GLM)({"inputs": PAGES[0], **options}) == handler(GLM)({"inputs": PAGES[0]})


def test_the_pages_of_a_document_are_decoded_together(handler):
    ocr = handler(GLM, cache_mb=0)
    runner = ocr._service.engine.batching.runner
    with mock.patch.object(runner, "decode", wraps=runner.decode) as decode:
        ocr({"inputs": document(PAGES)})
    assert max(len(call.args[0]) for call in decode.call_args_list) == 3


def test_slow_pages_are_finished_before_all_the_others_are_begun(handler, monkeypatch):
    ocr = handler(GLM, cache_mb=0, batch_tokens=64)
    batching, at_once = ocr._service.engine.batching, []
    decode = batching.runner.decode
    monkeypatch.setattr(
        batching.runner, "decode", lambda chunks: at_once.append(len(chunks)) or decode(chunks)
    )
    batched = ocr({"inputs": document(PAGES)})
    assert max(at_once) > 1
    at_once.clear()
    monkeypatch.setattr(batching.scheduler.admission, "patience", 0)
    assert ocr({"inputs": document(PAGES)}) == batched
    assert max(at_once) == 1

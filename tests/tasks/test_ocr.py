import pytest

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

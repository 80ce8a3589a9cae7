import numpy as np
import pytest
import torch
import transformers as tf

from mmhandlers import InputError, LimitError
from tests import recipes
from tests.inputs import b64, image_part, picture, user
from tests.spy import text_for

QWEN = "qwen3_vl_embedding"


@pytest.mark.parametrize("build", [QWEN, "qwen2_vl", "idefics3"])
@pytest.mark.parametrize(
    ("text", "size"),
    [("red shoes", None), (None, (200, 150)), (" tall \n", (900, 1200)), (None, (3000, 20)), ("a", (1, 1))],
)
def test_vector_is_the_existing_recipes(handler, tiny, build, text, size):
    image = size and picture(1, size)
    reply = handler(build, task="vl-embedding")(
        {"inputs": {"text": text, "image_base64": image and b64(image)}}
    )
    assert reply == {
        "embedding": pytest.approx(recipes.embedding(tiny(build), text, image), abs=2e-5),
        "dimension": 96,
    }


def test_image_beside_text_is_not_ignored(handler):
    embed = handler(QWEN)
    both = embed({"text": "a", "image": b64(picture())})
    assert both["embedding"] == pytest.approx(
        embed({"text": "a", "image_base64": b64(picture())})["embedding"], abs=1e-5
    )
    assert np.dot(both["embedding"], embed({"text": "a"})["embedding"]) < 0.999


@pytest.mark.parametrize("inputs", [{}, None, "", {"text": "", "image_base64": ""}, {"text": None}])
def test_nothing_to_embed(handler, inputs):
    with pytest.raises(ValueError, match=r"^Either 'text' or 'image_base64' must be provided$"):
        handler(QWEN)({"inputs": inputs})


@pytest.mark.parametrize("image", ["not base64!", b64(b"not an image"), 5])
def test_undecodable_image(handler, image):
    with pytest.raises(ValueError, match=r"^Invalid image_base64"):
        handler(QWEN)({"inputs": {"image_base64": image}})


def test_strings_get_bare_vectors(handler):
    embed = handler(QWEN)
    vector = pytest.approx(embed({"text": "a"})["embedding"], abs=1e-5)
    assert embed({"inputs": "a"}) == vector
    assert embed({"inputs": ["b c", "a"]})[1] == vector
    assert embed({"inputs": ["a"], "details": True})[0]["embedding"] == vector
    with pytest.raises(InputError, match=r"inputs\[1\]: Either"):
        embed({"inputs": ["a", ""]})


def test_similarity_in_both_client_forms(handler):
    embed = handler(QWEN)
    source, other = embed({"inputs": ["a", "b c"]})
    fields = {"source_sentence": "a", "sentences": ["b c", "a"]}
    expected = pytest.approx([np.dot(source, other), 1], abs=1e-5)
    assert embed({"inputs": fields}) == expected
    assert embed({"inputs": None, **fields}) == expected
    with pytest.raises(InputError, match="together"):
        embed({"inputs": {"source_sentence": "a"}})


def test_normalize_can_be_turned_off(handler):
    raw = np.array(handler(QWEN)({"inputs": "a", "normalize": False}))
    assert np.linalg.norm(raw) > 2
    assert raw / np.linalg.norm(raw) == pytest.approx(handler(QWEN)({"inputs": "a"}), abs=1e-5)


def test_a_system_turn_replaces_the_instruction(handler, tiny):
    messages = [{"role": "system", "content": "Find it."}, user(image_part(picture()), "shoes")]
    expected = recipes.embedding(tiny(QWEN), "shoes", picture(), "Find it.")
    assert handler(QWEN)({"inputs": messages})["embedding"] == pytest.approx(expected, abs=2e-5)


def test_long_text_is_refused_or_cut_on_request(handler):
    embed = handler(QWEN, max_context=400)
    with pytest.raises(LimitError, match="truncate"):
        embed({"text": "x" * 500})
    reply = embed({"text": "x" * 500, "truncate": True, "details": True})
    assert 390 < reply["usage"]["prompt_tokens"] <= 400
    assert "cut" in reply["warnings"][0]
    assert text_for(embed, {"text": "x" * 500, "truncate": True}).endswith(
        "x<|im_end|>\n<|im_start|>assistant\n<|endoftext|>"
    )


def test_dual_encoder_gives_its_towers_vectors(handler, tiny):
    processor, model = recipes.load(tiny("clip"), tf.AutoModel)
    with torch.inference_mode():
        expected = model(**processor(text=["red shoes"], images=[picture()], return_tensors="pt"))
    text, image = expected.text_embeds[0].numpy(), expected.image_embeds[0].numpy()
    items = [
        {"text": "red shoes"},
        {"image": picture()},
        {"text": "red shoes", "image": picture()},
        {"text": "a"},
    ]
    replies = [reply["embedding"] for reply in handler("clip")({"inputs": items})]
    assert replies[0] == pytest.approx(text, abs=1e-5)
    assert replies[1] == pytest.approx(image, abs=1e-5)
    assert replies[2] == pytest.approx((text + image) / np.linalg.norm(text + image), abs=1e-5)


def test_dual_encoder_never_cuts_text_unasked(handler):
    with pytest.raises(LimitError, match="reads 77"):
        handler("clip")({"text": "x" * 100})
    cut = handler("clip")({"text": "x" * 100, "truncate": True})
    assert cut["embedding"] == handler("clip")({"text": "x" * 76})["embedding"]
    assert cut["warnings"]

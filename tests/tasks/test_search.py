"""vl-embedding's options for a whole catalogue, and ranking."""

import base64

import numpy as np
import pytest
import torch
import transformers as tf
from qwen_vl_utils import process_vision_info

from mmhandlers import InputError
from tests import recipes
from tests.inputs import b64, image_part, movie, picture, user

QWEN = "qwen3_vl_embedding"
MAKERS_LIMITS = {"min_pixels": 4096, "max_pixels": 1_843_200}


def near(vector):
    return pytest.approx(vector, abs=2e-5)


def makers_inputs(processor, system, turn):
    messages = [{"role": "system", "content": system}, turn]
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images, _ = process_vision_info(messages, image_patch_size=16)
    return processor(text=[text], images=images, do_resize=False, return_tensors="pt")


def test_the_instruction_of_the_deployment_and_of_the_request(handler, tiny):
    embed = handler(QWEN, instruction="Products")
    assert embed({"inputs": "a"}) == near(recipes.embedding(tiny(QWEN), "a", instruction="Products"))
    assert embed({"inputs": "a", "instruction": "Query"}) == near(
        recipes.embedding(tiny(QWEN), "a", instruction="Query")
    )
    with pytest.raises(InputError, match="no instruction"):
        handler("clip")({"inputs": "a", "instruction": "Query"})


def test_dimensions_cut_and_normalise_again(handler):
    whole = np.array(handler(QWEN)({"inputs": "a"}))
    assert handler(QWEN)({"text": "a", "dimensions": 16}) == {
        "embedding": near(whole[:16] / np.linalg.norm(whole[:16])),
        "dimension": 16,
    }
    with pytest.raises(InputError, match="have 96"):
        handler(QWEN)({"text": "a", "dimensions": 97})


def test_base64_is_little_endian_float32(handler):
    packed = handler(QWEN)({"text": "a", "encoding_format": "base64"})["embedding"]
    assert np.frombuffer(base64.b64decode(packed), "<f4") == near(handler(QWEN)({"inputs": "a"}))


def test_several_images_and_a_video_in_one_item(handler):
    item = {
        "image": [picture(1, (1280, 640)), picture(2, (64, 64))],
        "video": movie([picture()] * 60),
        "details": True,
    }
    given = handler(QWEN)(item | {"max_image_side": 128})["given"]
    assert given["images"] == [[128, 64], [64, 64]]
    assert given["videos"][0]["frames"] == 6


@pytest.mark.parametrize(
    ("asked", "used"), [(None, "Represent the user's input."), (" Find it ", "Find it."), ("Why?", "Why?")]
)
@torch.inference_mode()
def test_the_official_recipe(handler, tiny, asked, used):
    processor, model = recipes.load(tiny(QWEN), tf.AutoModel)
    image = picture(1, (1500, 1000) if asked is None else (50, 30))
    hidden = model(
        **makers_inputs(processor, used, user(image_part(image, **MAKERS_LIMITS), "a"))
    ).last_hidden_state[0, -1]
    reply = handler(QWEN, embedding_recipe="official")({"image": image, "text": "a", "instruction": asked})
    assert reply["embedding"] == near((hidden / hidden.norm()).tolist())


def test_the_fingerprint_follows_what_changes_vectors(handler):
    def fingerprint(embed, **options):
        return embed({"text": "a", "details": True, **options})["fingerprint"]

    usual = fingerprint(handler(QWEN))
    assert usual == fingerprint(handler(QWEN, cache_mb=0), image=picture(), encoding_format="base64")
    changes = [
        {"instruction": "b"},
        {"dimensions": 8},
        {"max_image_side": 99},
        {"max_pixels": 9999},
        {"normalize": False},
    ]
    others = [fingerprint(handler(QWEN), **change) for change in changes]
    others += [
        fingerprint(handler(QWEN, embedding_recipe="official")),
        fingerprint(handler("qwen3_vl", task="vl-embedding")),
    ]
    assert len({usual, *others}) == 8


def test_a_fingerprint_stays_the_same_between_releases(handler, monkeypatch):
    monkeypatch.setitem(vars(handler(QWEN)._service.task), "_weights_digest", "weights")
    assert handler(QWEN)({"text": "a", "details": True})["fingerprint"] == "18f16cb1d3491dd1"


def test_ranking_by_cosine(handler):
    embed, documents = (
        handler(QWEN),
        [{"image": b64(picture())}, {"text": "boots"}, {"text": "a", "image": b64(picture(1))}],
    )
    query = embed({"inputs": "shoes", "instruction": "Query"})
    scores = [np.dot(query, reply["embedding"]) for reply in embed(documents)]
    documents[1] = "boots"
    reply = embed({"inputs": {"query": "shoes", "documents": documents, "top_n": 2, "instruction": "Query"}})
    assert reply == {
        "results": [{"index": i, "relevance_score": near(scores[i])} for i in np.argsort(scores)[:0:-1]]
    }


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({"query": "a"}, "Invalid documents"),
        ({"documents": ["a"]}, "Invalid query"),
        ({"query": "a", "documents": ["b", {"image": "!"}]}, r"Invalid documents\[1\]\.image"),
        ({"query": "a", "documents": ["b"], "text": "c"}, "inside"),
    ],
)
def test_a_bad_ranking_names_its_field(handler, body, error):
    with pytest.raises(InputError, match=error):
        handler(QWEN)(body)


@pytest.mark.parametrize("fast_path", [True, False])
@torch.inference_mode()
def test_a_rerankers_score_is_the_sigmoid_of_yes_less_no(handler, tiny, fast_path):
    processor, model = recipes.load(tiny("qwen3_vl_reranker"), tf.AutoModelForImageTextToText)
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    opening = "<Instruct>: Given a search query, retrieve relevant candidates that answer the query."
    opening += "<Query>:shoes\n<Document>:"
    yes, no = processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
    scores = []
    for part in ("boots", image_part(picture(), **MAKERS_LIMITS)):
        logits = model(**makers_inputs(processor, system, user(opening, part))).logits[0, -1]
        scores.append(float(torch.sigmoid(logits[yes] - logits[no])))
    rerank = handler("qwen3_vl_reranker", fast_path=fast_path)
    results = rerank({"query": "shoes", "documents": ["boots", {"image": picture()}]})["results"]
    assert {result["index"]: result["relevance_score"] for result in results} == near(dict(enumerate(scores)))
    with pytest.raises(InputError, match="reranker"):
        rerank({"text": "a"})


@pytest.mark.parametrize(
    "fields", [{"query": "a", "documents": ["b"]}, {"source_sentence": "a", "sentences": ["b"]}]
)
def test_an_empty_inputs_stands_in_beside_top_level_fields(handler, fields):
    answer = handler("qwen3_vl_embedding")
    answer({"inputs": fields})  # so that both of the next are read from the cache
    assert answer({"inputs": "", **fields}) == answer({"inputs": fields})

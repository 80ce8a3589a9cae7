"""ColQwen2 gives transformers' own vectors and scores."""

import base64
import shutil

import numpy as np
import pytest
import torch
import transformers as tf

from mmhandlers import EndpointHandler, InputError
from tests import recipes
from tests.inputs import document, edit_json, picture
from tests.spy import text_for

PAGES = [picture(1, (160, 120)), picture(2, (90, 300)), picture(3, (1000, 800))]
QUERIES = ["total", "Where is the invoice number?"]


@pytest.fixture(scope="module")
@torch.inference_mode()
def theirs(tiny):
    """The vectors of each query and page, and the scores of each pair."""
    processor, model = recipes.load(tiny("colqwen2"), tf.ColQwen2ForRetrieval)
    queries = [model(**processor(text=[text])).embeddings[0] for text in QUERIES]
    pages = [model(**processor(images=[page])).embeddings[0] for page in PAGES]
    # One pair at a time: in a batch, its zeros of padding would stand in for a negative best match.
    scores = [[float(processor.score_retrieval([query], [page])) for page in pages] for query in queries]
    return [each.numpy() for each in (*queries, *pages)], scores


def assert_as_transformers(embed, theirs):
    vectors, scores = theirs
    replies = embed([{"text": text} for text in QUERIES] + [{"image": page} for page in PAGES])
    for reply, expected in zip(replies, vectors, strict=True):
        np.testing.assert_allclose(reply["embedding"], expected, atol=2e-5)
        assert (reply["tokens"], reply["dimension"]) == expected.shape
    for query, expected in zip(QUERIES, scores, strict=True):
        results = embed({"query": query, "documents": [{"image": page} for page in PAGES]})["results"]
        assert [each["index"] for each in results] == np.argsort(expected)[::-1].tolist()
        assert [each["relevance_score"] for each in results] == pytest.approx(
            sorted(expected)[::-1], abs=1e-4
        )


def test_a_mixed_batch_gives_transformers_vectors_and_scores(handler, theirs):
    assert_as_transformers(handler("colqwen2"), theirs)


@pytest.mark.cuda
def test_and_so_it_does_on_a_gpu(on_gpu, theirs):
    assert_as_transformers(on_gpu("colqwen2"), theirs)


def test_a_document_with_text_stacks_the_vectors_of_its_parts(handler, theirs):
    item = {"image": document(PAGES[:2]), "text": QUERIES[0], "encoding_format": "base64"}
    reply = handler("colqwen2")(item)
    found = np.frombuffer(base64.b64decode(reply["embedding"]), "<f4").reshape(reply["tokens"], -1)
    np.testing.assert_allclose(found, np.concatenate([theirs[0][each] for each in (2, 3, 0)]), atol=2e-5)


def test_text_stays_text_and_is_cut_only_on_request(handler):
    embed = handler("colqwen2", max_context=64)
    assert embed({"text": "<|image_pad|>"})["tokens"] > embed({"text": "a"})["tokens"] + 5
    with pytest.raises(InputError, match="MMHANDLERS_TRUNCATE"):
        embed({"text": "x" * 99})
    assert text_for(embed, {"text": "x" * 99, "truncate": True}).endswith("x" + "<|endoftext|>" * 10 + "\n")
    with pytest.raises(InputError, match="no instruction"):
        embed({"image": picture(), "instruction": "Find"})


def test_colpali_engines_format_does_not_pass_for_it_in_silence(tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(architectures=["ColQwen2"]))
    with EndpointHandler(str(folder), task="vl-embedding") as embed:
        assert "tokens" not in embed({"text": "a"}) and "ends in -hf" in caplog.text

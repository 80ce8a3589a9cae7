"""Embeddings keep the reading that existing indexes were made with; every other use gets the viewer's."""

import pytest

from tests.media.files import encode, picture

EMBEDDER = "qwen3_vl_embedding"
FLAT = picture().resize((96, 32))
FAX = encode(FLAT, "TIFF", dpi=(200, 100))
TRUE = FLAT.resize((96, 64))


def test_embeddings_are_corrected_only_on_request_and_then_have_another_fingerprint(handler):
    usual, corrected = handler(EMBEDDER), handler(EMBEDDER, embed_as_viewed=True)
    old, new = (embed({"image": FAX, "details": True}) for embed in (usual, corrected))
    assert old["embedding"] == pytest.approx(usual({"image": FLAT})["embedding"], abs=1e-5)
    assert new["embedding"] == pytest.approx(usual({"image": TRUE})["embedding"], abs=1e-5)
    assert old["embedding"] != pytest.approx(new["embedding"], abs=1e-3)
    assert old["fingerprint"] != new["fingerprint"]


def test_a_reranker_stores_no_vectors_and_is_corrected(handler):
    def score(image):
        reply = handler("qwen3_vl_reranker", fast_path=True)({"query": "a", "documents": [{"image": image}]})
        return reply["results"][0]["relevance_score"]

    assert score(FAX) == pytest.approx(score(TRUE), abs=1e-6)
    assert score(FAX) != pytest.approx(score(FLAT), abs=1e-6)

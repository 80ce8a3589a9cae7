"""Labels through InferenceClient, and the routes whose shape cannot hold them."""

from huggingface_hub import InferenceClient

from tests.inputs import picture, saved

LABELS = ["a cat", "a dog"]


def test_inference_client_classifies_an_image(live, handler):
    found = InferenceClient(live("clip").url, token="-").zero_shot_image_classification(
        saved(picture()), LABELS
    )
    expected = handler("clip")({"image": picture(), "candidate_labels": LABELS})
    assert [{"label": each.label, "score": each.score} for each in found] == expected
    for labels in (LABELS, ",".join(LABELS)):
        assert (
            live("clip").post(data=saved(picture()), params={"candidate_labels": labels}).json() == expected
        )


def test_the_embeddings_route_refuses_what_is_not_one_vector(live):
    assert live("clip").post("/v1/embeddings", json={"input": "a", "per_page": True}).status_code == 400
    assert "each token" in live("colqwen2").post("/v1/embeddings", json={"input": "a"}).text
    assert (
        len(live("colqwen2").post("/v1/rerank", json={"query": "a", "documents": ["b"]}).json()["results"])
        == 1
    )

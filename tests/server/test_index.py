"""Indexes and labels over HTTP."""

from huggingface_hub import InferenceClient

from tests.cli.commands import command
from tests.inputs import picture, saved, sound, wav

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


def test_batch_and_search_through_an_endpoint(live, tmp_path):
    for name, content in {
        "a.png": saved(picture(1)),
        "b.png": saved(picture(2)),
        "c.wav": wav(sound()),
    }.items():
        (tmp_path / name).write_bytes(content)
    out, url = tmp_path / "out.jsonl", ("--url", live("clip").url)
    assert (
        "2 added, 0 changed, 0 kept, 0 dropped, 0 failed, 1 skipped"
        in command("batch", tmp_path, "--out", out, *url)[1]
    )
    assert '"id": "b.png"' in command("search", out, "--image", tmp_path / "b.png", "--top", 1, *url)[1]
    other = ("--url", live("qwen3_vl_embedding").url)
    assert "cannot be compared" in command("batch", tmp_path, "--out", out, *other)[1]

"""Checkpoints as their makers publish them, and as fine-tunes leave them."""

import json
import shutil

import pytest
from safetensors import safe_open

from mmhandlers import EndpointHandler
from tests import recipes
from tests.cli.commands import command
from tests.inputs import edit_json, image_part, picture, user
from tests.tiny import layouts

EMBEDDER, RERANKER = "qwen3_vl_embedding", "qwen3_vl_reranker"
DETAILS = {"text": "red shoes", "details": True}
RANKING = {"query": "shoes", "documents": ["boots", "a lamp"]}


@pytest.fixture
def renamed(tiny, tmp_path_factory):
    """A copy of a build, under a name that tells nothing."""
    return lambda build: shutil.copytree(tiny(build), tmp_path_factory.mktemp("copy") / "tuned")


@pytest.mark.parametrize(
    ("build", "name"),
    [
        ("qwen2_vl", "visual.merger.ln_q.weight"),
        ("qwen2_5_vl", "model.layers.0.mlp.up_proj.weight"),
        ("qwen2_audio", "language_model.lm_head.weight"),
    ],
)
def test_the_builds_have_the_published_tensor_names(tiny, build, name):
    """They rely on transformers to write the old names back."""
    with safe_open(tiny(build) / "model.safetensors", "numpy") as weights:
        assert name in list(weights.keys())


@pytest.mark.parametrize("build", ["qwen2_vl_2b", "qwen2_5_vl"])
def test_a_flat_config_answers_as_transformers_does(tiny, caplog, build):
    caplog.set_level("INFO", "mmhandlers")
    messages = [user(image_part(picture()), "What?")]
    with EndpointHandler(tiny(build)) as chat:
        reply = chat({"messages": messages, "max_new_tokens": 6, "temperature": 0})
    assert reply["output"] == [recipes.qwen_chat(tiny(build), messages, max_new_tokens=6)]
    assert "plain batches" not in caplog.text and "turned off" not in caplog.text


@pytest.mark.parametrize("mark", ["template", "score"])
def test_a_renamed_reranker_is_told_by_either_of_its_files(handler, renamed, mark):
    folder = renamed(RERANKER)
    if mark == "score":
        shutil.rmtree(folder / "additional_chat_templates")
        (folder / "1_LogitScore").mkdir()
        (folder / "1_LogitScore/config.json").write_text("{}")
    expected = handler(RERANKER, embedding_recipe="reranker")(RANKING)["results"]
    assert EndpointHandler(folder)(RANKING)["results"] == [pytest.approx(each, abs=1e-5) for each in expected]


def test_doctor_wants_a_rerankers_output_layer(renamed):
    folder = renamed(EMBEDDER)
    command("pack", folder, "--set", "embedding_recipe=reranker")
    assert "would be left random: lm_head.weight" in command("doctor", folder)[1]


@pytest.mark.parametrize("place", [None, "chat_template.json", "tokenizer_config.json"])
def test_an_embedder_saved_with_an_output_layer_is_told_by_its_template(tiny, renamed, place):
    folder = renamed(EMBEDDER)
    assert "user\\'s" in (folder / "chat_template.jinja").read_text()
    shutil.copy(tiny("qwen3_vl") / "model.safetensors", folder)
    if place:
        layouts.move_template(folder, place)
    command("pack", folder)
    assert json.loads((folder / "mmhandlers.json").read_text()) == {"task": "vl-embedding"}


def test_a_tokenizer_that_lost_the_pooled_token_is_noticed(tiny, renamed, caplog):
    usual = EndpointHandler(renamed(EMBEDDER))(DETAILS)
    assert "Vectors are read at" not in caplog.text
    folder = renamed(EMBEDDER)
    shutil.copy(tiny("qwen3_vl") / "tokenizer.json", folder)
    plain = EndpointHandler(folder)(DETAILS)
    warning = r"Vectors are read at the token '\n', but Qwen3-VL embedders are trained on '<|endoftext|>'"
    assert warning in caplog.text
    assert plain["embedding"] == pytest.approx(recipes.embedding(folder, "red shoes"), abs=2e-5)
    assert plain["embedding"] != pytest.approx(usual["embedding"], abs=1e-2)
    assert plain["fingerprint"] == usual["fingerprint"]
    assert plain["processor_fingerprint"] != usual["processor_fingerprint"]
    command("pack", folder)
    assert f"warning: {warning}" in command("doctor", folder)[1]


def test_the_processor_fingerprint_follows_its_files_alone(renamed):
    folder = renamed(EMBEDDER)

    def fingerprint():
        return EndpointHandler(folder, fast_path=False)(DETAILS)["processor_fingerprint"]

    seen = [fingerprint()]
    edit_json(folder / "config.json", lambda config: config.update(note="moved"))
    folder = folder.rename(folder.with_name("moved"))
    assert fingerprint() == seen[0]
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        edit_json(folder / name, lambda config: config.update(image_mean=[0.4] * 3))
        seen.append(fingerprint())
    template = folder / "chat_template.jinja"
    template.write_text("Read this. " + template.read_text())
    assert len({*seen, fingerprint()}) == 4


def test_batch_resumes_a_file_without_that_fingerprint_and_then_holds_to_it(renamed, tmp_path):
    folder, table, out = renamed(EMBEDDER), tmp_path / "rows.csv", tmp_path / "out.jsonl"

    def batch(rows):
        table.write_text("text\n" + "".join(f"coat {row}\n" for row in range(rows)))
        return command("batch", table, "--out", out, "--model", folder)

    batch(1)
    edit_json(out, lambda result: result.pop("processor_fingerprint"))
    assert batch(2)[0] == 0
    before = out.read_text()
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(image_mean=[0.4] * 3))
    status, printed = batch(3)
    assert status and "Use the same tokenizer, template and processor files" in printed
    assert out.read_text() == before

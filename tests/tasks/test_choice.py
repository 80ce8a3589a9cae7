"""Which task runs, and on which weights."""

import json
import logging
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from mmhandlers import EndpointHandler, StartupError
from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.settings import load_settings
from mmhandlers.tasks.choice import choose_task_and_weights
from tests.inputs import edit_json, picture

OWN_TASK = """
from mmhandlers.tasks import Generate, Task, sampling_from

class Counting(Task):
    def prepare(self, item):
        return [Generate(item.messages, sampling_from(item.options, max_new_tokens=3))]

    def finish(self, item, results):
        return {"words": len(results[0].text.split())}
"""


def choice(folder):
    task, files = choose_task_and_weights(folder, load_settings(folder))
    return task.name, files.source


@pytest.mark.parametrize("spelling", ["vl-embedding", "VL_EMBEDDING", " Vl-Embedding\n"])
def test_any_spelling_of_a_task(tiny, monkeypatch, spelling):
    monkeypatch.setenv("TASK", spelling)
    assert choice(tiny("qwen2_vl"))[0] == "vl-embedding"


def test_the_order_of_sources(tmp_path, monkeypatch):
    (tmp_path / "mmhandlers.json").write_text(json.dumps({"task": "ocr"}), encoding="utf-8-sig")
    monkeypatch.setenv("TASK", "custom")
    assert choice(tmp_path) == ("ocr", "zai-org/GLM-OCR")
    monkeypatch.setenv("TASK", "vl-chat")
    assert choice(tmp_path) == ("vl-chat", "Qwen/Qwen2-VL-7B-Instruct")
    monkeypatch.setenv("MMHANDLERS_TASK", "audio_chat")
    assert choice(tmp_path) == ("audio-chat", "Qwen/Qwen2-Audio-7B-Instruct")
    monkeypatch.setenv("QWEN_MODEL_ID", "org/qwen")
    assert choice(tmp_path)[1] == "org/qwen"
    monkeypatch.setenv("MMHANDLERS_MODEL_ID", "org/named")
    assert choice(tmp_path)[1] == "org/named"
    (tmp_path / "model.safetensors").touch()
    assert choice(tmp_path)[1] == str(tmp_path)


def test_an_unknown_task_lists_the_known(tmp_path, monkeypatch):
    monkeypatch.setenv("TASK", "chat")
    with pytest.raises(StartupError, match=r"'chat'.*vl-embedding, vl-chat, projector-vqa, audio-chat, ocr"):
        EndpointHandler(tmp_path)


@pytest.mark.parametrize(
    ("build", "task"),
    [
        ("qwen2_vl", "vl-chat"),
        ("qwen3_vl", "vl-chat"),
        ("qwen3_vl_embedding", "vl-embedding"),
        ("qwen3_vl_reranker", "vl-embedding"),
        ("clip", "vl-embedding"),
        ("qwen2_audio", "audio-chat"),
        ("glm_ocr", "ocr"),
        ("projector", "projector-vqa"),
    ],
)
def test_the_task_is_inferred_and_logged(tiny, caplog, build, task):
    with caplog.at_level(logging.INFO, "mmhandlers"):
        assert choice(tiny(build))[0] == task
    assert task in caplog.text


def test_a_folder_that_does_not_decide_asks(tiny, tiny_copy, tmp_path):
    folder = tiny_copy("qwen3_vl_embedding")
    shutil.copy(tiny("qwen3_vl_reranker") / "chat_template.jinja", folder)
    for undecided in (folder, tmp_path):
        with pytest.raises(StartupError, match="set TASK"):
            EndpointHandler(undecided)


def test_a_task_beside_the_handler(tiny_copy, monkeypatch):
    folder = tiny_copy("qwen2_vl")
    (folder / "beside.py").write_text(OWN_TASK)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("TASK", "beside:Counting")
    good, bad = EndpointHandler(folder)({"inputs": [{"image": picture(), "prompt": "?"}, {"image": "!"}]})
    assert (good["words"], list(bad)) == (3, ["error"])


def test_a_task_from_an_entry_point(tiny, tmp_path, monkeypatch):
    (tmp_path / "installed.py").write_text(OWN_TASK)
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info" / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info" / "entry_points.txt").write_text(
        "[mmhandlers.tasks]\nword_count = installed:Counting\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert EndpointHandler(tiny("qwen2_vl"), task="Word-Count")({"prompt": "?"})["words"] == 3


@pytest.mark.parametrize(
    ("task", "error"), [("absent:Task", "beside handler.py"), ("json:JSONDecoder", "subclass")]
)
def test_a_wrong_task_of_ones_own(tiny, task, error):
    with pytest.raises(StartupError, match=error):
        EndpointHandler(tiny("qwen2_vl"), task=task)


def test_the_digest_follows_the_weights_not_the_folder(tiny, tiny_copy):
    folder = tiny_copy("clip")
    edit_json(folder / "config.json", lambda config: config.update(note="moved"))
    before = ModelFiles(str(folder)).weights_digest()
    assert before == ModelFiles(str(tiny("clip"))).weights_digest()
    weights = load_file(folder / "model.safetensors")
    weights["visual_projection.weight"] = weights["visual_projection.weight"] + 0.01
    save_file({name: value.clone() for name, value in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    assert ModelFiles(str(folder)).weights_digest() != before

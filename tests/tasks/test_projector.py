import os
import shutil

import pytest
import torch

from mmhandlers import EndpointHandler, InputError, StartupError
from tests.inputs import b64, document, edit_json, image_part, picture, user
from tests.spy import assert_same_inputs, inputs_for

BUILD = "projector"
ASK = {"image": b64(picture()), "question": "What?"}


def test_the_answer_ends_with_the_turn(handler):
    reply = handler(BUILD)({"inputs": ASK})
    assert reply.keys() == {"answer", "checkpoint"}
    assert reply["checkpoint"] == "latest"
    assert 8 <= len(reply["answer"].split()) <= 12


def test_an_end_of_turn_marker_of_plain_text(tiny_copy, handler):
    folder = tiny_copy(BUILD)
    template = "{% for m in messages %}{{ m.content }}\n{{ 'h' if m.role == 'assistant' }}\n{% endfor %}"
    (folder / "backbone" / "chat_template.jinja").write_text(template)
    assert len(EndpointHandler(folder)(ASK)["answer"].split()) == 4  # every fifth word starts with h


def test_messages_become_one_question_about_the_last_image(handler):
    messages = [
        {"role": "system", "content": " One "},
        user(image_part(picture(1)), " ", "Two", image_part(picture())),
    ]
    vqa = handler(BUILD)
    assert_same_inputs(
        inputs_for(vqa, {"messages": messages}), inputs_for(vqa, ASK | {"question": "One\nTwo"})
    )
    assert_same_inputs(inputs_for(vqa, {"messages": messages, "question": "What?"}), inputs_for(vqa, ASK))
    assert "last of the 2" in vqa({"messages": messages})["warnings"][0]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"question": " "}, "^question is required"),
        ({"image": ""}, "^image is required"),
        ({"image": document([picture(), picture()])}, "'pages'"),
    ],
)
def test_errors(handler, change, error):
    with pytest.raises(InputError, match=error):
        handler(BUILD)({"inputs": ASK | change})


def test_inference_client_shape(handler):
    assert handler(BUILD)({"inputs": ASK["image"], "question": "What?"}) == [handler(BUILD)(ASK)]


def test_laguna_variables(tiny_copy, monkeypatch, handler):
    folder = tiny_copy(BUILD)
    shutil.copytree(folder / "latest", folder / "runs" / "7")
    moved = (folder / "backbone").rename(folder.parent / "elsewhere")
    for name, value in dict(
        CHECKPOINT_PATH="/runs/7/", MODEL_ID=moved, MAX_NEW_TOKENS=3, VISION_DEVICE="cpu"
    ).items():
        monkeypatch.setenv(f"LAGUNA_{name}", str(value))
    reply = EndpointHandler(folder)(ASK | {"max_new_tokens": 0})
    assert reply["checkpoint"] == "runs/7"
    assert reply["answer"].split() == handler(BUILD)(ASK)["answer"].split()[:3]


def test_the_newest_checkpoint_is_the_last_resort(tiny_copy):
    folder = tiny_copy(BUILD)
    shutil.copytree(folder / "latest", folder / "a" / "new")
    os.utime((folder / "latest").rename(folder / "old") / "projector.pt", (1, 1))
    assert EndpointHandler(folder)(ASK)["checkpoint"] == "a/new"


def test_a_mistyped_checkpoint_path_does_not_pick_another(tiny, monkeypatch):
    monkeypatch.setenv("LAGUNA_CHECKPOINT_PATH", "latets")
    with pytest.raises(StartupError, match=r"'latets'.*: latest"):
        EndpointHandler(tiny(BUILD))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"projector": "linear"}, "'projector'"),
        ({"hidden_dim": 8}, "size mismatch"),
        ({"encoder": "pil"}, "input_dim"),
        ({"encoder_id": ""}, "encoder_id"),
    ],
)
def test_a_wrong_spec_fails_at_start_up(tiny_copy, change, error):
    folder = tiny_copy(BUILD)
    edit_json(folder / "latest" / "projector_spec.json", lambda spec: spec.update(change))
    with pytest.raises(StartupError, match=error):
        EndpointHandler(folder)


def test_a_renamed_key_fails_at_start_up(tiny_copy):
    path = tiny_copy(BUILD) / "latest" / "projector.pt"
    weights = torch.load(path, weights_only=True)
    weights["two.bias"] = weights.pop("2.bias")
    torch.save(weights, path)
    with pytest.raises(StartupError, match=r"2\.bias"):
        EndpointHandler(path.parents[1])


def test_a_pickle_cannot_run_code(tiny_copy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = tiny_copy(BUILD)
    torch.save({"0.weight": MakesAFolder()}, folder / "latest" / "projector.pt")
    with pytest.raises(StartupError, match=r"projector\.pt"):
        EndpointHandler(folder)
    assert not (tmp_path / "ran").exists()

"""The manual's examples run, and give replies of the shape that it shows."""

import json
import re
import sys
from pathlib import Path

import pytest

from mmhandlers import EndpointHandler
from mmhandlers.settings import Settings
from tests.inputs import b64, document, movie, picture, sound, wav
from tests.tiny.helper_models import TURNS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BUILDS = {
    "vl-embedding": "qwen3_vl_embedding",
    "vl-chat": "qwen2_vl",
    "projector-vqa": "projector",
    "audio-chat": "qwen2_audio",
    "ocr": "glm_ocr",
}
FILES = {
    "jpg": picture,
    "wav": lambda: wav(sound(0, 45)),
    "mp4": lambda: movie([picture()] * 4),
    "pdf": lambda: document([picture(1), picture(2)], "PDF"),
}
# A request's fence names its task. A fence named "reply" may follow it.
EXAMPLE = re.compile(rf"```json ({'|'.join(BUILDS)})\n(.*?)```\n(?:```json reply\n(.*?)```)?", re.DOTALL)
EXAMPLES = [
    pytest.param(*found, id=page.stem) for page in PAGES for found in EXAMPLE.findall(page.read_text())
]
TASKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/writing-a-task.md").read_text(), re.DOTALL)


def shape(value):
    if isinstance(value, dict):
        return {key: shape(inner) for key, inner in value.items()}
    return [shape(value[0])] if isinstance(value, list) else type(value)


@pytest.mark.parametrize(("task", "request_text", "reply_text"), EXAMPLES)
def test_an_example_request(handler, task, request_text, reply_text):
    body = re.sub(r"https://example\.com/\w+\.(\w+)", lambda url: b64(FILES[url[1]]()), request_text)
    reply = handler(BUILDS[task], fetch_urls=False)(json.loads(body))
    assert '"error"' not in json.dumps(reply)
    if reply_text:
        assert shape(reply) == shape(json.loads(reply_text))


def test_every_task_has_examples():
    assert {example.values[0] for example in EXAMPLES} == BUILDS.keys()


def test_the_example_task(tiny_copy, monkeypatch):
    folder = tiny_copy("qwen2_vl")
    (folder / "alt_text.py").write_text(TASKS[0])
    monkeypatch.setattr("sys.path", list(sys.path))
    reply = EndpointHandler(folder, task="alt_text:AltText")(
        {"image": [picture(1), picture(2)], "language": "Welsh"}
    )
    assert len(set(reply["alt"])) == 2


def test_the_example_task_with_a_helper(tiny, tmp_path, monkeypatch):
    code = TASKS[1].replace("microsoft/resnet-50", str(tiny("image_classifier")))
    (tmp_path / "identify.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with EndpointHandler(tiny("qwen2_vl"), task="identify:Identify") as identify:
        reply = identify({"image": picture()})
    assert reply["label"] in TURNS.values() and reply["colour"]


def test_every_setting_is_on_its_page():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

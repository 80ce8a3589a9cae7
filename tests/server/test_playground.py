"""The page in headless Chromium. Each test leaves a screenshot in its tmp_path."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from tests.inputs import b64, content_of, document, picture, saved, sound, user, wav
from tests.server.live import PATIENCE, file_part, pieces

playwright = pytest.importorskip("playwright.sync_api")

MARKUP = "<img src=x onerror=alert(1)>"
PNG = ("photo.png", "image/png", saved(picture(size=(320, 240))))
DROP = """files => {
  const dataTransfer = new DataTransfer();
  for (const [name, type, data] of files)
    dataTransfer.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt(0))], name, {type}));
  document.getElementById("drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("no chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, tmp_path):
    page, faults, asked = browser.new_page(viewport={"width": 1100, "height": 900}), [], []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: asked.append(request.url))
    yield page
    page.screenshot(path=tmp_path / "page.png")
    assert not faults
    assert not [url for url in asked if url.startswith("http") and not url.startswith(page.url)]
    page.close()


def ask(page, files, prompt):
    page.evaluate(DROP, [(name, kind, b64(data)) for name, kind, data in files])
    page.fill("#prompt", prompt)
    page.click("#send")
    page.wait_for_selector("#status:has-text('Done'), #error:not(:empty)")
    return page.text_content("#answer")


@pytest.mark.parametrize(
    ("build", "file", "prompt", "preview"),
    [
        ("qwen2_vl", PNG, "What is it?", "img"),
        ("projector", PNG, "What is it?", "img"),
        ("glm_ocr", ("scan.pdf", "application/pdf", document([picture(1), picture(2)], "PDF")), "", "iframe"),
        ("qwen2_audio", ("memo.wav", "audio/wav", wav(sound())), "What is it?", "audio"),
    ],
    ids=["chat", "projector", "ocr", "audio"],
)
def test_a_dropped_file_gets_its_answer(page, live, handler, build, file, prompt, preview):
    page.goto(live(build).url)
    page.click("summary")
    page.fill("#options", '{"temperature": 0}')
    messages = [user(file_part(file[2]), *filter(None, [prompt]))]
    assert ask(page, [file], prompt) == content_of(handler(build)({"messages": messages, "temperature": 0}))
    shown, answer = (page.locator(name).bounding_box() for name in (f"figure {preview}", "#answer"))
    assert shown["x"] + shown["width"] <= answer["x"]


def test_dropped_images_are_ranked_or_embedded(page, live, handler):
    files = [(f"{seed}.png", "image/png", saved(picture(seed))) for seed in range(4)]
    page.goto(live("qwen3_vl_embedding").url)
    assert ask(page, files[:1], "").startswith("96 dimensions: ")
    ask(page, files, "red shoes")
    ranking = handler("qwen3_vl_embedding")(
        {"query": "red shoes", "documents": [{"image": each[2]} for each in files]}
    )
    captions = page.locator("figcaption").all_text_contents()
    assert [caption[-5:] for caption in captions] == [f"{each['index']}.png" for each in ranking["results"]]


def test_output_names_and_errors_stay_text(page, live, monkeypatch):
    server = live("qwen2_vl")
    monkeypatch.setattr(server.service.task.model, "text_of", lambda tokens: MARKUP)
    page.goto(server.url)
    assert ask(page, [(MARKUP, *PNG[1:])], "Hi") == page.text_content("figcaption") == MARKUP
    assert page.locator("img").count() == 1
    assert ask(page, [("broken.png", "image/png", b"no image")], "Hi") == ""
    assert "not an image" in page.text_content("#error")


def test_the_answer_grows_and_can_be_stopped(page, live):
    server = live("qwen2_vl")
    page.goto(server.url)
    page.fill("#prompt", "Hi")
    with server.held():
        page.click("#send")
        page.wait_for_selector("#answer:has-text('B')")
        assert page.text_content("#status") == "Working…"
        page.click("#stop")
        page.wait_for_selector("#status:has-text('Stopped')")


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl")
def test_the_key_is_asked_for_and_the_copied_command_gives_the_same_answer(page, live, tmp_path):
    server, name = live("qwen2_vl"), '-it\'s $(touch oops) "a".png'
    (tmp_path / name).write_bytes(PNG[2])
    with server.settings(api_key=SecretStr("s3cret")):
        page.goto(server.url)
        page.fill("#key", "s3cret")
        answer = ask(page, [(name, *PNG[1:])], "What's `touch oops` in 100% \\n größer?")
        page.click("#copy")
        command = page.text_content("#curl")
        variables = os.environ | {"MMHANDLERS_API_KEY": "s3cret"}
        output = subprocess.check_output(["sh", "-c", command], cwd=tmp_path, env=variables, timeout=PATIENCE)
    assert answer and "".join(pieces(SimpleNamespace(text=output.decode()))) == answer
    assert "s3cret" not in command and not (tmp_path / "oops").exists()

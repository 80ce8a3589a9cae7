"""A backend that is wrong for the job, down, slow or broken."""

import base64
import logging
import traceback
from itertools import chain

import pytest

from mmhandlers import DeadlineError, EndpointHandler, InferenceError, InputError, StartupError
from mmhandlers.errors import CLOSED
from mmhandlers.media.budget import Budget
from tests.inputs import b64, document, picture, user
from tests.pipeline.scripted import NAME, ask, script
from tests.remote.stand_in import PATIENCE, STALL, event, pieces, refuses, says, stand_in

HELLO = {"messages": [user("Hello")]}
SECRET = "hunter2"


@pytest.fixture
def start(weightless, backend):
    def started(build="qwen2_vl", **settings):
        return EndpointHandler(
            weightless(build), **{"task": "vl-chat", "backend_url": backend.url} | settings
        )

    return started


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG, "mmhandlers")
    yield
    assert SECRET not in "".join(map(logging.Formatter().format, caplog.get_records("call")))


def with_password(url):
    return url.replace("//", f"//user:{SECRET}@")


def is_discreet(caught):
    return SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_backend_that_goes_down(start):
    with stand_in() as own:
        chat = start(backend_url=with_password(own.url))
        assert chat(HELLO) == {"output": ["Hi"]}
    with pytest.raises(InferenceError, match="cannot be reached") as running:
        chat(HELLO)
    with pytest.raises(StartupError, match=f"{own.url}. The backend cannot be reached") as starting:
        start(backend_url=with_password(own.url))
    assert is_discreet(running) and is_discreet(starting)
    assert "127.0.0.1" not in str(running.value)


@pytest.mark.parametrize("before", [[], ["Half"]])
def test_a_backend_that_falls_silent(front, backend, monkeypatch, before):
    chat = front("qwen2_vl")
    monkeypatch.setattr(chat._service.engine.client, "timeout", 0.2)
    backend.script = lambda _: (200, chain(pieces(before, None), [STALL]))
    with pytest.raises(InferenceError, match=r"nothing for 0.2 seconds.*MMHANDLERS_BACKEND_TIMEOUT"):
        chat(HELLO)


def test_the_timeout_is_the_setting(start, backend):
    backend.script = lambda _: (200, [STALL])
    with pytest.raises(StartupError, match=r"nothing for 0\.2 seconds"):
        start(backend_timeout=0.2)


def test_an_abandoned_request_hangs_up_on_a_silent_backend(front, backend):
    service = front("qwen2_vl")._service
    budget = Budget(service.settings)

    def stall():
        budget.deadline = 0
        yield STALL

    backend.script = lambda _: (200, stall())
    (outcome,) = service.answer(service.read(HELLO), budget)
    assert isinstance(outcome, DeadlineError)
    assert backend.hung_up.wait(PATIENCE)


@pytest.mark.parametrize(
    ("script", "error", "words"),
    [
        (refuses(500, SECRET), InferenceError, "HTTP 500. Its log"),
        (refuses(401, SECRET), InferenceError, "MMHANDLERS_BACKEND_API_KEY"),
        (refuses(429), InferenceError, "busy"),
        (refuses(307), InferenceError, "MMHANDLERS_BACKEND_URL"),
        (refuses(400, SECRET), InferenceError, "HTTP 400"),
        (refuses(400, SECRET, param="temperature"), InputError, "Invalid temperature"),
        (refuses(400, param="mm_processor_kwargs"), InputError, "--trust-request-mm-kwargs"),
        (says("Half", reason=None), InferenceError, "broke off"),
        (says("Half", reason="abort"), InferenceError, "gave up"),
        (lambda _: (200, [b"<html>Welcome</html>"]), InferenceError, "broke off"),
        (lambda _: (200, [event({"error": {"message": SECRET, "code": 500}})]), InferenceError, "HTTP 500"),
        (lambda _: (200, [f"data: {SECRET}\n\n".encode()]), InferenceError, "OpenAI's format"),
        (lambda _: (200, [event({"choices": [{"delta": {"content": 5}}]})]), InferenceError, "format"),
        (lambda _: (200, [b"data: [DONE]\n\n"]), InferenceError, "OpenAI's format"),
    ],
)
def test_its_errors_are_put_in_our_words(front, backend, script, error, words):
    chat = front("qwen2_vl")
    backend.script = script
    with pytest.raises(error, match=words) as caught:
        chat(HELLO)
    assert is_discreet(caught)
    backend.script = says("Again")
    assert chat(HELLO) == {"output": ["Again"]}


def test_one_failed_page_leaves_the_others(front, backend):
    read, scripts = front("glm_ocr"), [says("Text"), refuses(500), says("Text")]
    backend.script = lambda body: scripts.pop()(body)
    (answer,) = read({"image": b64(document([picture(seed) for seed in range(3)]))})
    assert sorted(page["finish_reason"] for page in answer["pages"]) == ["error", "stop", "stop"]


def test_credentials_are_sent(start, backend):
    start(backend_url=f"{backend.url}/v1/", backend_api_key=SECRET)
    assert backend.authorization == f"Bearer {SECRET}"
    start(backend_url=with_password(backend.url))
    assert backend.authorization == "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()


def test_the_model_and_its_context_are_the_backends(start, backend):
    backend.cards = [{"id": "other"}, {"id": "ours", "root": "/models/qwen2_vl", "max_model_len": 300}]
    chat = start()
    assert backend.bodies[0]["model"] == "ours"
    with pytest.raises(InputError, match="context holds 300"):
        chat({"messages": [user("word " * 400)]})
    backend.cards = [{"id": "other"}, {"id": "another"}]
    with pytest.raises(StartupError, match="None of its models"):
        start()


def test_a_cap_that_it_cannot_keep_to_fails_at_start_up(start, backend):
    refusal = refuses(400, param="mm_processor_kwargs")
    backend.script = lambda body: (refusal if "mm_processor_kwargs" in body else says("Hi"))(body)
    assert start("idefics3")({"image": b64(picture()), "prompt": "What?"}) == {"output": ["Hi"]}
    with pytest.raises(StartupError, match="--trust-request-mm-kwargs"):
        start("idefics3", max_pixels=100)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "vl-embedding"}, "cannot run vl-embedding"),
        ({"task": "projector-vqa"}, "cannot run projector-vqa"),
        ({"task": "audio-chat"}, "audio-chat with Qwen2-Audio"),
        ({"quantize": "int8"}, "quantise on the backend"),
        ({"backend_url": f"user:{SECRET}@127.0.0.1"}, "Invalid MMHANDLERS_BACKEND_URL"),
        ({"backend_url": f"http://127.0.0.1:{SECRET}"}, "Invalid MMHANDLERS_BACKEND_URL"),
        ({"backend_api_key": f"{SECRET}\nX"}, "Invalid MMHANDLERS_BACKEND_API_KEY"),
    ],
)
def test_what_it_cannot_serve_fails_at_start_up(start, backend, settings, words):
    with pytest.raises(StartupError, match=words) as caught:
        start(**settings)
    assert is_discreet(caught) and not backend.bodies


def test_an_event_too_long_to_read_is_not_skipped(front, backend, monkeypatch):
    chat = front("qwen2_vl")
    monkeypatch.setattr("mmhandlers.remote.client.LONGEST_READ", 1000)
    backend.script = says("a", "b" * 2000, "c")
    with pytest.raises(InferenceError, match="broke off"):
        chat(HELLO)


def test_work_that_arrives_after_closing_fails_as_it_does_locally(weightless, backend, monkeypatch):
    def run(item):
        handler.close()
        try:
            yield [ask("Hi")]
        except InferenceError as error:
            thrown.append(str(error))
        return {}

    script(monkeypatch, run)
    handler, thrown = EndpointHandler(weightless("qwen2_vl"), task=NAME, backend_url=backend.url), []
    with pytest.raises(InferenceError, match="has been closed"):
        handler({"prompt": "Hi"})
    assert thrown == [CLOSED]


@pytest.mark.parametrize(
    "busy", [refuses(429), refuses(503), lambda _: (200, [event({"error": {"code": 503}})])]
)
def test_a_busy_reply_is_tried_again(front, backend, busy):
    read, scripts = front("glm_ocr"), [says("Text"), says("Text"), busy, says("Text")]
    backend.script = lambda body: scripts.pop()(body)
    (answer,) = read({"image": b64(document([picture(seed) for seed in range(3)]))})
    assert ([page["text"] for page in answer["pages"]], scripts) == (["Text"] * 3, [])


def test_text_that_was_told_is_not_written_twice(front, backend):
    chat = front("qwen2_vl")
    backend.script = lambda _: (200, chain(pieces(["Half"], None), [event({"error": {"code": 503}})]))
    (reply,) = chat({"inputs": [HELLO]})
    assert reply["retry"] and "busy" in reply["error"] and len(backend.bodies) == 1

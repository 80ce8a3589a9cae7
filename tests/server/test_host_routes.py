import json

import pytest
from PIL import Image

from tests.inputs import b64, document, movie, one_request, picture, saved, sound, user, wav

PNG = saved(picture())
PAGES = [picture(1), picture(2)]
TIFF = document([picture(1), picture(2)])
SMALL = {"max_pixels": 20_000}


def typed(content_type, **headers):
    return {"Content-Type": content_type, **headers}


@pytest.mark.parametrize("build", ["qwen2_vl", "glm_ocr", "qwen3_vl_embedding", "projector", "qwen2_audio"])
@pytest.mark.parametrize("like_host", [False, True])
def test_a_client_of_the_host_gets_the_handlers_reply(live, handler, build, like_host):
    body = {"inputs": one_request(build)}
    handler(build)(body)  # so that every reply below comes from the same caches
    for path in ("/", "/predict"):
        assert live(build, like_host).post(path, json=body).json() == handler(build)(body)


@pytest.mark.parametrize("content_type", ["application/pdf", "application/x-www-form-urlencoded", None])
def test_a_raw_document_takes_its_options_from_the_query(live, handler, content_type):
    pdf, options = document(PAGES, "PDF"), {"pages": "2", **SMALL}
    reply = live("glm_ocr").post(data=pdf, headers=typed(content_type), params=options).json()
    assert reply == handler("glm_ocr")({"inputs": pdf, "parameters": options})
    assert [page["page"] for page in reply[0]["pages"]] == [2]


def test_raw_audio_and_video(live, handler):
    recording, video = wav(sound()), movie([picture(seed) for seed in range(4)])
    reply = live("qwen2_audio").post("/?temperature=0", data=recording, headers=typed("audio/mp3")).json()
    assert reply == handler("qwen2_audio")({"inputs": recording, "temperature": 0})
    reply = live("qwen2_vl").post(data=video, headers=typed("video/mp4")).json()
    assert reply == handler("qwen2_vl")({"video": video})


@pytest.mark.parametrize("name", ["max_new_tokens", "max_tokens"])
def test_the_bodys_parameters_win_over_the_query(live, name):
    body = {"inputs": {"prompt": "Hi"}, "parameters": {name: 2}}
    reply = live("qwen2_vl").post("/?max_new_tokens=5&details=true", json=body).json()
    assert reply["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("name", ["image", "file"])
def test_a_form_holds_files_and_fields(live, handler, name):
    images = [saved(page) for page in PAGES]
    fields = {"prompt": "Was ist größer?", "parameters": json.dumps({"max_new_tokens": 4})}
    reply = live("qwen2_vl").post(files=[(name, ("a.png", image)) for image in images], data=fields).json()
    assert reply == handler("qwen2_vl")({"image": images, "prompt": fields["prompt"], "max_new_tokens": 4})


def test_a_form_ranks_uploads(live, handler):
    images = [saved(page) for page in PAGES]
    files = [("documents", ("a.png", image)) for image in images]
    results = live("clip").post(files=files, data={"query": "shoes"}).json()["results"]
    expected = handler("clip")({"query": "shoes", "documents": [{"image": image} for image in images]})
    assert results == [pytest.approx(result, abs=1e-5) for result in expected["results"]]


CUT_FORM = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\nHi\r\n--b\r\nContent-Disposition: '


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data": b""}, "body is empty"),
        ({"data": b'{"prompt": "s3cret'}, "not valid JSON"),
        ({"data": b'{"prompt": "\xff"}'}, "not valid JSON"),
        ({"data": b"[" * 5000}, "not valid JSON"),
        ({"data": b"s3cret", "headers": typed("text/plain")}, "not valid JSON"),
        ({"data": b"s3cret", "headers": typed("image/png")}, "Invalid inputs"),
        ({"data": b"x", "headers": {"Content-Encoding": "gzip"}}, "uncompressed"),
        ({"data": b"s3cret", "headers": typed("multipart/form-data")}, "form cannot be read"),
        ({"data": b"s3cret", "headers": typed("multipart/form-data; boundary=b")}, "form cannot be read"),
        ({"data": CUT_FORM, "headers": typed("multipart/form-data; boundary=b")}, "closing boundary"),
        ({"files": {"image": ("a.png", b""), "prompt": (None, "Hi")}}, "image: the file is empty"),
        ({"files": [("prompt", (None, "a")), ("prompt", (None, "b"))]}, "prompt: it was sent 2 times"),
        ({"files": {"file": (None, "s3cret")}}, "should be an uploaded file"),
        ({"data": PNG, "params": "prompt=s3cret%E9"}, "query string is not UTF-8"),
        ({"json": {"prompt": "Hi", "temperature": "s3cret"}}, "Invalid temperature"),
    ],
)
def test_bad_input_is_400_and_quotes_nothing(live, arguments, words):
    response = live("qwen2_vl").post(**arguments)
    assert response.status_code == 400
    assert words in response.json()["error"]
    assert "s3cret" not in response.text


def test_in_band_errors_stay_in_band(live):
    ocr = live("glm_ocr").post(json={"inputs": b64(b"no image")})
    assert ocr.status_code == 200 and ocr.json()[0]["error"].startswith("Image decode failed")
    audio = live("qwen2_audio").post(json={"inputs": {}})
    assert (audio.status_code, audio.json()) == (200, {"error": "audio_base64 is required"})


@pytest.mark.parametrize(("like_host", "status"), [(False, 500), (True, 400)])
def test_our_own_fault_hides_its_cause(live, monkeypatch, like_host, status):
    server = live("qwen2_vl", like_host)
    monkeypatch.setattr(server.service.task, "reply", lambda *_: {}["s3cret"])
    response = server.post(json={"inputs": {"prompt": "Hi"}})
    assert response.status_code == status
    assert "KeyError" in response.json()["error"] and "s3cret" not in response.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"json": {"messages": [user("Hi")]}}, "without 'inputs'"),
        ({"data": b'{"inputs": ""}', "headers": typed("application/json; charset=utf-8")}, "Content-Type"),
        ({"data": PNG}, "Content-Type"),
        ({"data": document(PAGES, "PDF"), "headers": typed("application/pdf")}, "Content-Type"),
        ({"data": document(PAGES, "PDF"), "headers": typed("image/png")}, "cannot decode"),
        ({"files": {"image": PNG}}, "Content-Type"),
        ({"json": {"inputs": {"prompt": "Hi"}}, "headers": {"Accept": "application/json, */*"}}, "Accept"),
    ],
)
def test_like_host_refuses_what_the_host_refuses(live, arguments, words):
    response = live("qwen2_vl", like_host=True).post(**arguments)
    assert response.status_code == 400 and words in response.json()["error"]


def test_like_host_has_only_the_hosts_routes(live):
    server = live("qwen2_vl", like_host=True)
    assert server.chat("Hi").status_code == 404
    assert server.get("/").text == server.get("/health").text == "Ok"


def test_like_host_loses_what_the_host_loses(live, handler):
    server, direct = live("glm_ocr", like_host=True), handler("glm_ocr")
    assert server.post(data=TIFF, headers=typed("image/tiff")).json() == direct(PAGES[0])
    clear = Image.new("RGBA", (64, 64))
    assert server.post(data=saved(clear), headers=typed("image/png")).json() == direct(clear.convert("RGB"))
    assert "usage" in server.post("/?details=true", json={"inputs": b64(PNG)}).json()[0]
    assert "usage" not in server.post("/?details=true", json={"inputs": b64(PNG), "parameters": {}}).json()[0]

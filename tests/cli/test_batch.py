import base64
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from mmhandlers.cli import batch
from tests.cli.commands import command, serving
from tests.inputs import b64, document, picture, saved, sound, wav

ROOT = Path(__file__).resolve().parents[2]
SHOES = [{"id": "a", "text": "red, é; shoes"}, {"id": "b", "text": "blue"}]


class Echo:
    """An endpoint whose reply is what it was sent. `before(items)` may answer in its place."""

    def __init__(self):
        self.fingerprint, self.requests, self.before = "one", [], lambda items: None

    def __call__(self, method, path, headers, body):
        items = json.loads(body)["inputs"]
        self.requests.append(items)
        self.authorization = headers["Authorization"]
        sent = [{name: item[name] for name in item if name != "details"} for item in items]
        return self.before(items) or (200, [{"sent": each, "fingerprint": self.fingerprint} for each in sent])


@pytest.fixture
def echo(tmp_path):
    endpoint = Echo()
    with serving(endpoint) as endpoint.url:
        endpoint.out = tmp_path / "out.jsonl"

        def run(content, *options, name="in.csv"):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            return command("batch", tmp_path / name, "--out", endpoint.out, "--url", endpoint.url, *options)

        endpoint.run = run
        yield endpoint


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def catalogue(count):
    return "id,text\n" + "".join(f"sku{number},item {number}\n" for number in range(count))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'id,text\na,"red, é; shoes"\nb,blue'),
        ("in.CSV", '\ufeffID; Text ;\r\na;"red, é; shoes";\r\n;;\r\nb;blue;\r\n'),
        ("in.csv", 'sep=;\n"Id";"TEXT"\n"a";"red, é; shoes"\n"b";"blue"\n'),
        ("in.csv", ',id,text\r0,a,"red, é; shoes"\r1,b,blue\r'),
        ("in.csv", 'id, text, role\na, "red, é; shoes", x\nb, blue, y\n'),
        ("in.tsv", "id\ttext\r\na\tred, é; shoes\r\nb\tblue\r\n".encode("utf-16")),
        (
            "in.jsonl",
            '\ufeff{"ID": "a", "Text": "red, é; shoes"}\r\n\n{"id": "b", "inputs": {"text": "blue"}}',
        ),
    ],
)
def test_tables_are_read_as_they_are_saved(echo, name, content):
    assert echo.run(content, name=name)[0] == 0
    assert [{"id": row["id"], **row["sent"]} for row in results(echo.out)] == SHOES


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("in.csv", "id,title\na,b", "line 1: the first row must be a header"),
        ("in.csv", "id,text\na,x\nb,red, blue", "line 3: the row has 3 cells"),
        ("in.csv", "id,text\na,red\nblue", "line 3: the row has 1 cells"),
        ("in.csv", 'id,text\na,"red\nb,blue', "line 2: a quote is not closed"),
        ("in.csv", "text,Inputs\na,b", "Rename that column"),
        ("in.csv", "text,Text\na,b", "'text' is named twice"),
        ("in.csv", "id,text\na,x\nid,text", "line 3: the header is repeated"),
        ("in.csv", "id,text\na,x\na,y", "line 3: the id 'a' is used twice"),
        ("in.csv", "id,text\n,x", "line 2: give every row an id"),
        ("in.csv", "text\né".encode("cp1252"), "Save it as UTF-8"),
        ("in.csv", "id,text\n", "nothing to answer"),
        ("in.jsonl", '{"text": "a"}\n{"id": 1, "text": "b"}', "line 2: give every row an id"),
        ("in.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not one valid JSON"),
        ("in.jsonl", '{"text": "a", "text": "b"}', "a key appears twice"),
        ("in.jsonl", '[{"text": "a"}]', "line 1 should be one object"),
        ("in.xlsx", "PK", "Save it as"),
    ],
)
def test_an_ambiguous_input_stops_before_any_work(echo, name, content, said):
    status, printed = echo.run(content, name=name)
    assert (status, echo.requests, echo.out.exists()) == (1, [], False)
    assert said in printed


def test_files_options_and_row_numbers(echo, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.png").write_bytes(saved(picture()))
    table = "Image URL,Question,price\nphotos/a.png,Own?,1\nphotos\\a.png,,\nphotos/b.png,,\n"
    status, printed = echo.run(table, "-o", "prompt=Shared?")
    first, second, third = results(echo.out)
    assert (first["id"], first["sent"]) == (
        1,
        {"image_url": b64(picture()), "question": "Own?", "price": "1"},
    )
    assert (second["id"], second["sent"]) == (2, {"image_url": b64(picture()), "prompt": "Shared?"})
    assert status == 1 and "b.png is missing" in third["error"] and "row 3" in printed


def test_a_rows_own_option_wins_wherever_it_stands(echo):
    rows = [{"text": "a", "parameters": {"max_new_tokens": 1}}, {"text": "b", "max_tokens": 2}]
    echo.run("\n".join(map(json.dumps, [*rows, {"text": "c"}])), "-o", "max_new_tokens=9", name="in.jsonl")
    assert [row["sent"] for row in results(echo.out)] == [*rows, {"text": "c", "max_new_tokens": "9"}]


def test_a_column_called_track_or_channel_is_no_option(echo):
    table = 'audio,Track,Channel,parameters\nAAAA,7,Radio 3,\nAAAA,8,Radio 4,"{""track"": 1}"\n'
    echo.run(table, "-o", "track=2")
    assert [row["sent"] for row in results(echo.out)] == [
        {"audio": "AAAA", "track": "2"},
        {"audio": "AAAA", "parameters": {"track": 1}},
    ]


def test_a_folders_files_are_told_by_content(echo, tmp_path):
    files = {
        "a.jpg": document([picture(), picture(1)], "PDF"),
        "b/c": wav(sound()),
        "d.txt": b"red",
        "e": b"?",
    }
    (tmp_path / "b").mkdir()
    for name, content in {**files, ".hidden": b"x"}.items():
        (tmp_path / name).write_bytes(content)
    for _ in range(2):  # the second run finds its own output in the folder
        command("batch", tmp_path, "--out", echo.out, "--url", echo.url)
    found = {row["id"]: row.get("sent") for row in results(echo.out)}
    image, audio = b64(files["a.jpg"]), b64(files["b/c"])
    assert found == {"a.jpg": {"image": image}, "b/c": {"audio": audio}, "d.txt": {"text": "red"}}


def test_a_killed_run_resumes_with_each_row_once(echo, tmp_path):
    (tmp_path / "in.csv").write_text(catalogue(200))
    arguments = ["batch", tmp_path / "in.csv", "--out", echo.out, "--url", echo.url, "--batch-size", "10"]
    for stop in ("item 50", "item 120"):
        reached, killed = threading.Event(), threading.Event()

        def hold(items, stop=stop, reached=reached, killed=killed):
            if any(item["text"] == stop for item in items):
                reached.set()
                killed.wait(120)

        echo.before = hold
        with subprocess.Popen([sys.executable, "-m", "mmhandlers", *arguments], cwd=ROOT) as process:
            was_reached = reached.wait(120)
            process.kill()
        killed.set()
        assert was_reached and 0 < len(results(echo.out)) < 200
        echo.out.write_bytes(echo.out.read_bytes()[:-9])  # as if the kill came in the middle of a line
    assert command(*arguments)[0] == 0
    found = [(row["id"], row["sent"]["text"]) for row in results(echo.out)]
    assert found == [(f"sku{number}", f"item {number}") for number in range(200)]


def test_the_first_releases_file_is_resumed(echo):
    echo.out.write_text('{"id": "sku0", "digest": "a68089c56ae2", "embedding": [1.0], "fingerprint": "one"}')
    assert echo.run(catalogue(2))[0] == 0
    assert echo.requests == [[{"text": "item 1", "details": True}]]
    assert [row["id"] for row in results(echo.out)] == ["sku0", "sku1"]


def test_results_are_never_mixed(echo):
    echo.run(catalogue(2))
    before, echo.fingerprint = echo.out.read_bytes(), "two"
    assert "has the fingerprint two" in echo.run(catalogue(3))[1]
    assert "have changed" in echo.run("id,text\nsku0,other")[1]
    assert "have changed" in echo.run(catalogue(2), "-o", "dimensions=4")[1]
    with FileLock(echo.out.with_name(".out.jsonl.lock")):
        assert "Another run" in echo.run(catalogue(2))[1]
    assert echo.out.read_bytes() == before


@pytest.mark.parametrize("content", ['{"id": 1, "text": "mine"}', "notes", "notes\n"])
def test_another_file_is_not_taken_for_results(echo, content):
    echo.out.write_text(content)
    assert "not a result of batch" in echo.run(catalogue(1))[1]
    assert echo.out.read_text() == content


def test_a_waking_endpoint_is_waited_for(echo):
    statuses = [503, 429]
    echo.before = lambda items: statuses and (statuses.pop(), {})
    assert echo.run(catalogue(2), "--token", "made-up")[0] == 0
    assert (len(echo.requests), len(results(echo.out)), echo.authorization) == (3, 2, "Bearer made-up")


@pytest.mark.parametrize(("status", "said"), [(401, "--token"), (400, "is paused"), (200, "runs mmhandlers")])
def test_a_broken_endpoint_fails_the_run_not_the_rows(echo, status, said):
    echo.before = lambda items: (status, {"error": "The endpoint is paused."})
    assert said in echo.run(catalogue(3))[1]
    assert not echo.out.exists()


def test_a_refused_row_spoils_no_other_and_can_be_retried(echo):
    echo.before = lambda items: (
        any(item.get("text") == "item 2" for item in items) and (413, {"error": "Big."})
    )
    assert echo.run(catalogue(5))[0] == 1
    assert [row["id"] for row in results(echo.out) if "Big." in row.get("error", "")] == ["sku2"]
    echo.before, echo.requests = lambda items: None, []
    assert (echo.run(catalogue(5))[0], echo.requests) == (1, [])
    assert echo.run(catalogue(5), "--retry-failed")[0] == 0
    assert [row["id"] for row in results(echo.out)] == ["sku0", "sku1", "sku3", "sku4", "sku2"]


def test_a_row_that_ran_out_of_a_shared_limit_is_tried_alone(echo):
    echo.before = lambda items: len(items) > 1 and (200, [{"error": "Out of time"}] * len(items))
    assert echo.run(catalogue(3))[0] == 0
    assert [len(items) for items in echo.requests] == [3, 1, 1, 1]


@pytest.mark.parametrize("gap", [{"remaining_pages": "2-3"}, {"pages": [{"page": 2, "error": "No memory."}]}])
def test_a_document_that_lacks_pages_is_a_failed_row(echo, gap):
    echo.before = lambda items: (200, [{"generated_text": "one", **gap}] * len(items))
    assert echo.run(catalogue(1))[0] == 1
    (row,) = results(echo.out)
    assert row["generated_text"] == "one" and " 2" in row["error"]
    echo.before = lambda items: None
    assert echo.run(catalogue(1), "--retry-failed")[0] == 0


def test_the_hub_token_is_for_the_hubs_endpoints_only(monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "made-up")
    assert batch.default_token("https://x.aws.endpoints.huggingface.cloud/") == "made-up"
    for url in ("http://x.endpoints.huggingface.cloud", "https://localhost/.endpoints.huggingface.cloud"):
        assert batch.default_token(url) is None


@pytest.mark.parametrize("form", ["float", "base64"])
def test_a_local_model_gives_the_handlers_vectors(tiny, handler, tmp_path, form):
    (tmp_path / "a.png").write_bytes(saved(picture()))
    (tmp_path / "in.csv").write_text("text,image,price\nred,a.png,1\n,,2\nblue,,3\n")
    out, npy = tmp_path / "out.jsonl", tmp_path / "out.npy"
    options = ("--npy", npy, "--model", tiny("qwen3_vl_embedding"), "-o", f"encoding_format={form}")
    assert command("batch", tmp_path / "in.csv", "--out", out, *options)[0] == 1
    replies = handler("qwen3_vl_embedding")(
        {"inputs": [{"text": "red", "image": picture()}, {"text": "blue"}]}
    )
    matrix, rows = np.load(npy), results(out)
    np.testing.assert_allclose(matrix[[0, 2]], [reply["embedding"] for reply in replies], atol=1e-5)
    assert np.isnan(matrix[1]).all() and "must be provided" in rows[1]["error"]
    stored = rows[0]["embedding"]
    assert (np.frombuffer(base64.b64decode(stored), "<f4") if form == "base64" else stored)[0] == matrix[0, 0]
    assert rows[0]["fingerprint"] == rows[2]["fingerprint"]

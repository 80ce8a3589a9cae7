"""`batch` when the back end or the disk gives way."""

import subprocess
import sys

import pytest

from mmhandlers.cli.batch import answering
from tests.cli.commands import command
from tests.cli.test_batch import ROOT, catalogue, echo, results  # noqa: F401
from tests.remote.stand_in import refuses, says, stand_in

DOWN = {"error": "The backend cannot be reached.", "retry": True}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(answering, "PAUSES", (0,) * 6)
    monkeypatch.setattr("mmhandlers.remote.engine.BUSY_PAUSES", (0,))


@pytest.fixture
def endpoint(request):
    return request.getfixturevalue("echo")


@pytest.mark.parametrize("failure", [DOWN, {"pages": [{"page": 2, **DOWN}]}])
def test_an_outage_that_ends_is_waited_for(endpoint, failure):
    endpoint.before = lambda items: 2 <= len(endpoint.requests) < 7 and (200, [failure] * len(items))
    assert endpoint.run(catalogue(6), "--batch-size", "2", "--concurrency", "1")[0] == 0
    assert [row["sent"]["text"] for row in results(endpoint.out)] == [f"item {n}" for n in range(6)]


def test_a_row_that_alone_fails_the_back_end_is_marked(endpoint):
    endpoint.before = lambda items: (200, [DOWN if item["text"] == "item 0" else {} for item in items])
    assert endpoint.run(catalogue(3))[0] == 1
    assert [("error" in row, "retry" in row) for row in results(endpoint.out)] == [
        (True, False),
        *[(False,) * 2] * 2,
    ]


@pytest.mark.parametrize("status", [500, 503])
def test_a_dead_back_end_stops_the_run_and_fails_no_row(tiny, tmp_path, monkeypatch, status):
    (tmp_path / "in.csv").write_text(catalogue(12))
    out, calls = tmp_path / "out.jsonl", []
    arguments = ("batch", tmp_path / "in.csv", "--out", out, "--model", tiny("qwen2_vl"), "--task", "vl-chat")
    with stand_in() as backend:
        monkeypatch.setenv("MMHANDLERS_BACKEND_URL", backend.url)
        backend.script = lambda body: (
            calls.append(body) or (says("Fine") if len(calls) < 7 else refuses(status))(body)
        )
        code, printed = command(*arguments, "--batch-size", "2", "--concurrency", "1")
        assert code == 1 and "No row was marked as failed" in printed and 0 < len(results(out)) < 12
        backend.script = says("Fine")
        assert command(*arguments)[0] == 0
    assert [row["id"] for row in results(out) if "error" not in row] == [f"sku{n}" for n in range(12)]


@pytest.mark.parametrize(
    ("rows", "width", "named"), [(50, 1, "out.jsonl"), (1, 900, "out.npy"), (90_000, 1, "TMPDIR")]
)
def test_a_full_disk_is_one_line_that_names_the_file(endpoint, tmp_path, rows, width, named):
    endpoint.before = lambda items: (200, [{"embedding": [0] * width}] * len(items))
    (tmp_path / "in.csv").write_text(catalogue(rows).replace("sku", "sku" * 10))
    arguments = ["batch", "in.csv", "--out", "out.jsonl", "--npy", "out.npy", "--url", endpoint.url]
    program = (
        f"import resource, runpy, sys; sys.path.insert(0, {str(ROOT)!r}); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); runpy.run_module('mmhandlers')"
    )
    line = [sys.executable, "-B", "-c", program, *arguments]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: ") and named in done.stderr.splitlines()[-1]
    assert not list(tmp_path.glob(".*.part"))

"""A file that hangs, balloons or crashes its decoder fails alone."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from mmhandlers import InferenceError, LimitError, MediaError
from mmhandlers.media import workers
from mmhandlers.media.documents import open_document
from mmhandlers.media.workers.pool import MOST_WORKERS
from tests.inputs import b64
from tests.media.files import budget
from tests.media.pdfs import nested_forms, numbered, strokes, typed
from tests.server.live import eventually

ROOT = Path(__file__).resolve().parents[2]


def workers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        try:
            found += [child] if "mmhandlers.media.workers" in child.cmdline() else []
        except psutil.Error:
            continue
    return found


@pytest.mark.parametrize(
    ("make", "size", "limit"),
    [(nested_forms, 7, {"decode_mb": 60}), (strokes, 400_000, {"decode_timeout": 1})],
)
def test_a_page_past_a_cap_fails_alone(make, size, limit):
    document = open_document(make(size, typed("Sound", points=90)), budget(**limit))
    with pytest.raises(LimitError, match=f"MMHANDLERS_{next(iter(limit)).upper()}"):
        document.render(1)
    assert document.render(2, 100_000).getextrema()[0] == (0, 255)


def test_the_reply_names_the_page_and_keeps_the_others(handler):
    body = {"image": b64(nested_forms(7, typed("Sound", points=90))), "max_tokens": 2, "max_pixels": 50_000}
    (reply,) = handler("glm_ocr", decode_mb=60)(body)
    assert "DECODE_MB" in reply["pages"][0]["error"] and reply["pages"][1]["text"]
    assert "Page 1 could not be read." in reply["warnings"]


def test_the_deadline_ends_a_worker():
    shared = budget()
    pid = workers.call(shared, os.getpid)
    shared.deadline = time.monotonic() + 0.2
    with pytest.raises(LimitError, match="REQUEST_TIMEOUT"):
        workers.call(shared, time.sleep, 600)
    assert not psutil.pid_exists(pid)


def test_a_crash_is_the_files_fault_and_the_worker_is_replaced():
    with pytest.raises(MediaError, match="crashed"):
        workers.call(budget(), os.abort)
    assert workers.call(budget(), os.getppid) == os.getpid()


def test_a_worker_has_no_torch():
    loaded = workers.call(budget(), eval, "list(__import__('sys').modules)")
    assert "pypdfium2" in loaded and not {"torch", "transformers"} & set(loaded)


def test_pages_render_side_by_side_but_one_request_does_not_take_every_worker():
    shared, held = budget(), []
    for _ in range(MOST_WORKERS // 2):
        held.append(workers.stream(shared, range, 2))
        next(held[-1])
    shared.deadline = time.monotonic() + 0.2
    with pytest.raises(LimitError, match="REQUEST_TIMEOUT"):
        workers.call(shared, os.getpid)
    assert workers.call(budget(), abs, -1) == 1
    shared.deadline = float("inf")
    assert [list(each) for each in held] == [[1]] * len(held) and shared.waited == 0


def test_killing_workers_at_random_loses_only_the_pages_that_they_held():
    documents, chance = [open_document(numbered(6), budget()) for _ in range(2)], random.Random(0)
    expected = [documents[0].render(number, 500_000).tobytes() for number in range(1, 7)]
    kills = 0
    with ThreadPoolExecutor(4) as pool:
        pages = [pool.submit(documents[n % 2].render, n % 6 + 1, 500_000) for n in range(120)]
        for moment in sorted(chance.sample(range(100), 5)):
            pages[moment].exception()
            if alive := workers_of():
                chance.choice(alive).kill()
                kills += 1
    lost = [page.exception() for page in pages if page.exception()]
    assert len(lost) <= kills and kills and all(type(error) is InferenceError for error in lost)
    assert all(page.exception() or page.result().tobytes() == expected[n % 6] for n, page in enumerate(pages))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy worker ends with its job")
def test_no_worker_outlives_a_killed_parent():
    program = """
from mmhandlers.media import workers
from tests.media.files import budget
idle, busy = workers.stream(budget(), range, 1), workers.stream(budget(), map, sum, [(), range(10**15)])
next(idle), next(busy), list(idle), print(flush=True), next(busy)
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = workers_of(parent.pid)
        parent.send_signal(signal.SIGKILL)
    assert len(children) == 2
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))


def test_a_file_named_like_a_standard_module_does_not_break_workers(tmp_path):
    (tmp_path / "logging.py").write_text("raise SystemExit(1)")
    program = f"""
import sys
from mmhandlers.media import workers
from tests.media.files import budget
sys.path.insert(0, {str(tmp_path)!r})
print(workers.call(budget(), abs, -7))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "7\n"

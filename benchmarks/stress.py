"""Send small requests that cost much, and watch the server's time, its memory and its other clients.

    python -m benchmarks.stress [NAME ...] [--bodies FOLDER]

Tiny builds are served with a 10 s deadline under a 4 GB cap (Linux only). A folder's bodies are named
TASK--NAME.json, and take the place of those below.
"""

import argparse
import json
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import requests
from PIL import Image

from benchmarks.media_limits import looped
from benchmarks.serving import server
from tests.inputs import b64, image_part, picture, saved, user
from tests.media import files, pdfs
from tests.processing.test_large_schemas import chain, held_to, shared_definitions
from tests.tiny import find_build

MB = 1_000_000
DEADLINE, MOST_SECONDS, MOST_BYTES, CAP_BYTES = 10, 13, 1_500 * MB, 4_000 * MB
BUILDS = {"ocr": "glm_ocr", "vl-chat": "qwen2_vl"}
SHORT = {"max_new_tokens": 2, "temperature": 0}
SMALL = SHORT | {"max_pixels": 50_176}
NEIGHBOURS = {"ocr": pdfs.numbered(1), "vl-chat": saved(picture())}


def black_square(side: int) -> str:
    return b64(files.png(side, side, 1, 0, [bytes((side + 7) // 8)] * side))


def long_video() -> str:
    return b64(looped(files.clip(stamps=range(240), rate=240), "mp4", 830))


BODIES = {
    "ocr--pdf-200-pages": lambda: SHORT | {"image": b64(pdfs.numbered(200))},
    "ocr--pdf-strokes": lambda: SMALL | {"image": b64(pdfs.strokes(200_000))},
    "ocr--pdf-forms-7": lambda: SMALL | {"image": b64(pdfs.nested_forms(7))},
    "ocr--schema-80": lambda: SMALL | {"image": b64(picture()), "schema": shared_definitions(80)},
    "ocr--schema-30-pages": lambda: (
        SHORT | {"image": b64(pdfs.numbered(30)), "schema": shared_definitions(1)}
    ),
    "vl-chat--pdf-100-pages": lambda: SHORT | {"image": b64(pdfs.numbered(100))},
    "vl-chat--schema-1000": lambda: held_to(
        {"properties": {f"p{n}": {"type": "string"} for n in range(1000)}}
    ),
    "vl-chat--schema-chain": lambda: held_to(chain(2500)),
    "vl-chat--photo": lambda: SHORT | {"image": b64(saved(Image.new("RGB", (4032, 3024), "red"), "JPEG"))},
    "vl-chat--resized": lambda: (
        SHORT
        | {"messages": [user(image_part(picture(), resized_height=15_000, resized_width=15_000), "What?")]}
    ),
    "vl-chat--png-4": lambda: SMALL | {"image": [black_square(15_800 - n) for n in range(4)]},
    "vl-chat--video-frames": lambda: SMALL | {"video": long_video()},
}


def resident(process: psutil.Process) -> int:
    total = 0
    for each in (process, *process.children()):
        with suppress(psutil.Error):
            total += each.memory_info().rss
    return total


def repeat(step, until: threading.Event, pause: float) -> list[tuple[float, object]]:
    """Give the seconds and the result of each call."""
    calls = []
    while not (calls and until.wait(pause)):
        began = time.perf_counter()
        result = step()
        calls.append((time.perf_counter() - began, result))
    return calls


def measure(name: str, body: dict, url: str, process: psutil.Process) -> bool:
    short = SMALL | {"image": b64(NEIGHBOURS[name.partition("--")[0]])}

    def ask(body: dict) -> tuple[int, str]:
        response = requests.post(url, json=body, timeout=120)
        return response.status_code, response.text

    expected, idle, done = ask(short), resident(process), threading.Event()
    with ThreadPoolExecutor() as pool:
        memory = pool.submit(repeat, lambda: resident(process), done, 0.02)
        others = pool.submit(repeat, lambda: ask(short), done, 0.2)
        health = pool.submit(repeat, lambda: requests.get(f"{url}/health", timeout=120).ok, done, 0.1)
        began = time.perf_counter()
        try:
            status, text = ask(body)
            seconds = time.perf_counter() - began
        finally:
            done.set()
    grown = max(size for _, size in memory.result()) - idle
    right = sum(reply == expected for _, reply in others.result())
    met = seconds < MOST_SECONDS and grown < MOST_BYTES and right == len(others.result()) and status < 500
    print(
        f"| {name} | {status} | {seconds:.1f} | {grown / MB:.0f} | {right} of {len(others.result())} "
        f"| {max(others.result())[0]:.2f} | {max(health.result())[0]:.2f} |{'' if met else ' MISSED'}",
        flush=True,
    )
    print(f"    {text[-200:]}", file=sys.stderr)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--bodies", type=Path)
    options = parser.parse_args()
    bodies = BODIES
    if options.bodies:
        paths = sorted(options.bodies.glob("*--*.json"))
        bodies = {path.stem: lambda path=path: json.loads(path.read_bytes()) for path in paths}
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    print("| Input | Status | Seconds | MB above idle | Others right | Their slowest, s | /health, s |")
    print("|---" * 7 + "|")
    met = []
    with tempfile.TemporaryDirectory() as folder:
        for task, build in BUILDS.items():
            find_build(build)(Path(folder) / task)
        for name, make in bodies.items():
            task, _, short_name = name.partition("--")
            if not options.names or short_name in options.names:
                settings = {"MMHANDLERS_TASK": task, "MMHANDLERS_REQUEST_TIMEOUT": str(DEADLINE)}
                with server(f"{folder}/{task}", **settings) as (url, process):
                    met.append(measure(name, make(), url, process))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())

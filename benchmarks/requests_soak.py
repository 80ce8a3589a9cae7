"""Whole requests on a tiny model: fetching side by side, memory over time, refusals, long documents.

python -m benchmarks.requests_soak
"""

import random
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from mmhandlers import EndpointHandler, InputError, LimitError
from tests.inputs import b64, document, movie, picture, saved
from tests.tiny import builds

FILLING, MEASURED = 500, 2000


def refusals(handler) -> None:
    nested: list = []
    for _ in range(100_000):
        nested = [nested]
    bodies = {
        "100,000 items": {"inputs": [{"prompt": "a"}] * 100_000},
        "100,000 levels": {"inputs": nested},
        "50 million characters": {"prompt": "word " * 10_000_000},
        "text 10 times the context": {"prompt": "x" * 330_000},
        "text at the request's limit": {"prompt": "word " * 399_000},
        "100,000 files": {"image": ["AAAA"] * 100_000},
        "a million turns": {"messages": [{"role": "user", "content": "a"}] * 1_000_000},
        "a billion new tokens": {"prompt": "a", "max_new_tokens": 10**9},
    }
    for name, body in bodies.items():
        with Peak() as peak:
            began = time.perf_counter()
            try:
                handler(body)
            except LimitError:
                seconds = time.perf_counter() - began
            else:
                raise SystemExit(f"{name} was not refused")
        print(f"refused {name}: {seconds:.2f} s, {peak.megabytes:.0f} MB")


class Peak:
    """The most resident memory that is added while it is open."""

    def __enter__(self):
        self.process, self.is_over = psutil.Process(), threading.Event()
        self.before = self.most = self.process.memory_info().rss
        self.thread = threading.Thread(target=self._watch)
        self.thread.start()
        return self

    def _watch(self) -> None:
        while not self.is_over.wait(0.005):
            self.most = max(self.most, self.process.memory_info().rss)

    def __exit__(self, *_) -> None:
        self.is_over.set()
        self.thread.join()
        self.megabytes = (self.most - self.before) / 1e6


def slow_urls(handler) -> None:
    class Slow(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.5)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(saved(picture(int(self.path[1:]), (56, 56))))

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 16

    with Server(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{number}" for number in range(8)]
        for name, inputs in (
            ("one item", {"image": urls}),
            ("eight items", [{"image": url} for url in urls]),
        ):
            began = time.perf_counter()
            reply = handler({"inputs": inputs, "max_new_tokens": 1})
            assert "error" not in str(reply)
            print(f"eight URLs of 0.5 s in {name}: {time.perf_counter() - began:.2f} s")
        server.shutdown()


def mixed_request(seed: int) -> dict:
    rng = random.Random(seed)
    image = picture(seed, (rng.randint(30, 300), rng.randint(30, 300)))
    makers = [
        lambda: {"prompt": f"question {seed}"},
        lambda: {"image": b64(saved(image, rng.choice(["JPEG", "PNG", "WEBP"])))},
        lambda: {"image": document([image, image], rng.choice(["PDF", "TIFF"]))},
        lambda: {"video": movie([picture(seed, (64, 48))] * 5), "max_pixels": 6000},
        lambda: {"image": saved(image)[:200]},
        lambda: [{"image": image, "prompt": str(number)} for number in range(3)],
    ]
    return {"inputs": rng.choice(makers)(), "max_new_tokens": 3, "max_pixels": 40_000}


def soak(handler) -> None:
    for seed in range(FILLING + MEASURED):
        if seed == FILLING:
            before = psutil.Process().memory_info().rss
        with suppress(InputError):
            handler(mixed_request(seed))
    after = psutil.Process().memory_info().rss
    print(
        f"{MEASURED} mixed requests: {before / 1e6:.0f} MB to {after / 1e6:.0f} MB, {after / before - 1:+.1%}"
    )


def long_documents(folder: Path) -> None:
    builds.glm_ocr(folder)
    handler = EndpointHandler(folder, cache_mb=0)
    for count in (40, 200, 400):
        pdf = document([picture(page, (85, 110)) for page in range(count)], "PDF", resolution=40)
        with Peak() as peak:
            began = time.perf_counter()
            (reply,) = handler({"inputs": pdf, "max_new_tokens": 1})
        seconds = time.perf_counter() - began
        print(f"{len(reply['pages'])} pages: {seconds:.1f} s, {peak.most / 1e6:.0f} MB in all")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        builds.qwen2_vl(Path(folder, "chat"))
        handler = EndpointHandler(Path(folder, "chat"), cache_mb=32, allowed_media_hosts="127.0.0.1")
        slow_urls(handler)
        soak(handler)
        refusals(handler)
        long_documents(Path(folder, "ocr"))


if __name__ == "__main__":
    main()

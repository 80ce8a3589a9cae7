"""How long a 16-token request waits for its first token while another's 200-page document is read.

python -m benchmarks.fairness [--device cuda] [--model glm-ocr] [--max-pixels N]
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.speed.contenders import wait_for_full_speed
from benchmarks.speed.models import SHAPES, source_of
from benchmarks.speed.workloads import Maker
from mmhandlers import EndpointHandler
from mmhandlers.media.budget import Budget
from tests.inputs import user

PAGES, SENT, SECONDS_APART = 200, 20, 1.3


def seconds_for(service, body: dict) -> tuple[float, float]:
    """Until its first token, and its last."""
    began, moments = time.perf_counter(), []
    request = service.read(body)
    (reply,) = service.answer(
        request, Budget(service.settings), lambda *_: moments.append(time.perf_counter())
    )
    assert isinstance(reply, dict), reply
    return moments[0] - began, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--model", default="glm-ocr", choices=[name for name in SHAPES if "audio" not in name]
    )
    parser.add_argument("--max-pixels", type=int)
    options = parser.parse_args()
    folder = Path(tempfile.gettempdir()) / "mmhandlers-benchmark"
    source = source_of(options.model, folder, full_size=options.device == "cuda")
    handler = EndpointHandler(source, task="ocr", device=options.device, max_pixels=options.max_pixels)
    wait_for_full_speed(handler)
    service, maker = handler._service, Maker("fairness", "image")

    def pages(count: int) -> dict:
        return {"inputs": maker.pdf(count)["pdf"], "max_new_tokens": 128, "stop_loops": False}

    def short() -> dict:
        return {
            "messages": [user({"type": "image", "image": maker.picture((112, 112))})],
            "max_new_tokens": 16,
        }

    page = median(seconds_for(service, pages(1) | {"max_new_tokens": 2})[0] for _ in range(3))
    alone = np.median([seconds_for(service, short()) for _ in range(5)], axis=0)
    budget, waits = Budget(service.settings), []
    document = threading.Thread(target=service.answer, args=(service.read(pages(PAGES)), budget))
    document.start()
    for _ in range(SENT):
        time.sleep(SECONDS_APART)
        waits.append(seconds_for(service, short()))
        if not document.is_alive():
            break
    budget.deadline = 0
    document.join()
    print(f"One page's first token takes {page:.2f} s.\n")
    print("| The short request | First token, s | Last token, s |\n|---|---|---|")
    rows = {
        "Alone": alone,
        f"Behind the document, median of {len(waits)}": np.median(waits, axis=0),
        "The slowest": np.max(waits, axis=0),
    }
    for name, (first, last) in rows.items():
        print(f"| {name} | {first:.2f} | {last:.2f} |")


if __name__ == "__main__":
    main()

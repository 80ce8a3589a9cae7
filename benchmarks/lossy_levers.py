"""What the settings that change results gain and lose, on SmolVLM as an embedder, on a CPU.

    python -m benchmarks.lossy_levers photo.jpg ...

Each photo is enlarged to 12 MP and saved as a JPEG first.
"""

import sys
import time
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.speed.contenders import wait_for_full_speed
from mmhandlers import EndpointHandler
from tests.inputs import saved

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LEVERS = {
    "default": {},
    "jpeg_draft": {"jpeg_draft": True},
    "int8_arithmetic": {"int8_arithmetic": True},
    "dtype=bfloat16": {"dtype": "bfloat16"},
}


def main() -> None:
    photos = [
        saved(Image.open(name).convert("RGB").resize((4000, 3000)), "JPEG", quality=90)
        for name in sys.argv[1:]
    ]
    exact: list = []
    for name, settings in LEVERS.items():
        handler = EndpointHandler(MODEL, task="vl-embedding", device="cpu", max_pixels=512**2, **settings)
        wait_for_full_speed(handler)
        began = time.perf_counter()
        replies = [handler({"image": photo, "details": True}) for photo in photos]
        seconds = (time.perf_counter() - began) / len(photos)
        handler.close()
        exact = exact or replies
        cosine = min(
            np.dot(one["embedding"], other["embedding"]) for one, other in zip(replies, exact, strict=True)
        )
        media = median(reply["timings"]["media_seconds"] for reply in replies)
        print(
            f"{name}: {seconds:.2f} s a photo, {media:.3f} s of it on media; lowest cosine {cosine:.5f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

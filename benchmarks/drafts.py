"""What a PDF's text layer saves as a draft, on the first page of each file.

    python -m benchmarks.drafts article.pdf invoice.pdf

A page's prompt is run first and cached, so that it and the two answers are timed apart, in seconds of the
process's CPU time. On the simulated GPU only the counts mean anything, and no time is shown.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pypdfium2

from mmhandlers import EndpointHandler
from mmhandlers.tasks import Generate, GenerationOptions, Item, Task, sampling_from
from tests.simulated_gpu import SimulatedGpu

SOFT_HYPHENS = dict.fromkeys([0x02, 0xAD, 0xFFFE])
SIMULATED = {"device": "cuda", "dtype": "float32", "batch_size": 2, "batch_mb": 200}


class DraftOptions(GenerationOptions):
    draft: str = ""


class Drafted(Task):
    name = "drafted"
    options = DraftOptions

    def prepare(self, item: Item) -> list[Generate]:
        sampling = sampling_from(item.options, 4096, temperature=0, repetition_penalty=1)
        return [Generate(item.messages, sampling, draft=item.options.draft)]

    def finish(self, item: Item, results: Any) -> dict[str, Any]:
        return {"text": results[0].text, "tokens": results[0].completion_tokens, "steps": results[0].steps}


def text_layer(path: Path) -> str:
    text = pypdfium2.PdfDocument(path)[0].get_textpage().get_text_range()
    return " ".join(text.translate(SOFT_HYPHENS).split())


def timed(handler: EndpointHandler, body: dict[str, Any]) -> tuple[dict[str, Any], float]:
    began = time.process_time()
    return handler(body), time.process_time() - began


def measure(handler: EndpointHandler, path: Path, prompt: str, shows_time: bool) -> bool:
    """Print a row of the table, and tell whether the draft left the text as it was."""
    body = {"image": path.read_bytes(), "pages": "1", "prompt": prompt}
    options = ({"max_new_tokens": 1}, {}, {"draft": text_layer(path)})
    (_, plain, drafted), seconds = zip(*(timed(handler, body | each) for each in options), strict=True)
    is_same = drafted["text"] == plain["text"]
    cells = [path.name, drafted["tokens"], f"{drafted['tokens'] / drafted['steps']:.2f}", is_same]
    cells += [f"{each:.1f}" if shows_time else "" for each in seconds]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-docling-258M")
    parser.add_argument("--prompt", default="Convert this page to docling.")
    parser.add_argument("--simulated-gpu", action="store_true")
    given = parser.parse_args()
    gpu, settings = (
        (SimulatedGpu(memory=6 * 10**9), SIMULATED) if given.simulated_gpu else (nullcontext(), {})
    )
    task = "benchmarks.drafts:Drafted"
    with gpu, EndpointHandler(given.model, task=task, request_timeout=3600, **settings) as handler:
        print("| Page | Tokens | Tokens a step | Same text | Prompt, s | Answer, s | With the draft, s |")
        print("|---" * 7 + "|")
        same = [measure(handler, path, given.prompt, not given.simulated_gpu) for path in given.files]
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main())

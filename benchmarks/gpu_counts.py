"""What the engine asks of a GPU, counted on the simulated L4. These are counts, not speeds.

    python -m benchmarks.gpu_counts

The models have the real ones' depth and a tiny width.
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers as tf

from mmhandlers import EndpointHandler
from mmhandlers.engine.prefix_cache import PAGE
from mmhandlers.engine.steps import Decode, Encode, Prefill, Step
from tests.engine.quoting import TASK, endless, with_drafts
from tests.inputs import document, edit_json, picture
from tests.simulated_gpu import SimulatedGpu
from tests.spy import prompts_for
from tests.tiny import builds

SEQUENCES = 32
LAYERS = 28
TOWER_BLOCKS = {"qwen2_vl": 32, "glm_ocr": 24, "qwen3_vl": 24}
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
PAGE_SIZE, SCALED_BATCH_TOKENS = (224, 308), 147  # 88 tokens to these, as an A4 page's 4,900 are to 8,192


class Count(NamedTuple):
    name: str
    value: float
    target: float


class Seen(NamedTuple):
    step: Step
    events: Counter
    held: int  # tokens of KV memory that sequences have


def deepened(build: str, folder: Path, layers: int, blocks: int) -> Path:
    """With random weights that never end an answer."""
    folder = folder / f"{build}-{layers}-{blocks}"
    getattr(builds, build)(folder)

    def deepen(config: dict) -> None:
        config["text_config"] |= {"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers}
        config["vision_config"]["depth"] = blocks

    edit_json(folder / "config.json", deepen)
    torch.manual_seed(0)
    network = tf.AutoModelForImageTextToText.from_config(tf.AutoConfig.from_pretrained(folder))
    network.generation_config = tf.GenerationConfig(eos_token_id=network.lm_head.out_features)
    network.save_pretrained(folder)
    return folder


def steps_for(gpu: SimulatedGpu, handler: EndpointHandler, body: object) -> list[Seen]:
    """The body's prompts reach the engine together, so that the steps are the same in every run."""
    engine, seen = handler._service.engine, []
    prompts, batching = prompts_for(handler, body), engine.batching

    def counted(paused: Encode | None = None, usual=batching._step) -> Step | None:
        before = gpu.events.copy()
        if step := usual(paused):
            events = Counter()
            for (kind, _), count in (gpu.events - before).items():
                events[kind] += count
            held = sum(len(table.pages) for table in batching.runner.cache.tables.values()) * PAGE
            seen.append(Seen(step, events, held))
        return step

    with mock.patch.object(batching, "_step", counted):
        wait(engine.submit(prompts, lambda: None))
    return seen


def start(folder: Path, **settings: object) -> EndpointHandler:
    return EndpointHandler(folder, device="cuda", cache_mb=0, batch_size=SEQUENCES, batch_mb=200, **settings)


def decoder_counts(gpu: SimulatedGpu, folder: Path) -> list[Count]:
    items = [{"prompt": f"Say {number}", "max_new_tokens": 6, **SAMPLED} for number in range(SEQUENCES)]
    full = {}
    for layers in (LAYERS, 2):
        with start(deepened("qwen2_vl", folder, layers, 2)) as handler:
            full[layers] = [
                each for each in steps_for(gpu, handler, items) if len(each.step.sequences) == SEQUENCES
            ]
    (prefill,) = (each.events for each in full[LAYERS] if isinstance(each.step, Prefill))
    decodes = [each.events for each in full[LAYERS] if isinstance(each.step, Decode)]
    in_graph = (decodes[-1]["replayed"] - full[2][-1].events["replayed"]) / (LAYERS - 2)
    return [
        Count("Syncs in a decode step, sampled", max(each["sync"] + each["upload"] for each in decodes), 1),
        Count("Launches outside the graph in that step", max(each["launch"] for each in decodes), 40),
        Count("Torch calls and kernels in a layer of the graph", in_graph, 14),
        Count("Launches in a prefill", prefill["launch"], 1_300),
    ]


def memory_counts(gpu: SimulatedGpu, folder: Path) -> list[Count]:
    rng = random.Random(0)
    lengths = [3_800] * 4 + [rng.randint(100, 700) for _ in range(SEQUENCES - 4)]
    items = [{"prompt": "^" * length, "max_new_tokens": 56} for length in lengths]
    with start(deepened("qwen2_vl", folder, 1, 1)) as handler:
        decodes = [each for each in steps_for(gpu, handler, items) if isinstance(each.step, Decode)]
    needed = sum(chunk.stop for each in decodes for chunk in each.step.chunks)
    return [
        Count(
            "KV memory taken by sequences, over what they need",
            sum(each.held for each in decodes) / needed,
            1.1,
        )
    ]


def document_counts(gpu: SimulatedGpu, folder: Path) -> list[Count]:
    body = {"inputs": document([picture(seed, PAGE_SIZE) for seed in range(16)]), "max_new_tokens": 4}
    syncs, captures = [], 0
    for build, blocks in TOWER_BLOCKS.items():
        settings = {"task": "ocr", "batch_tokens": SCALED_BATCH_TOKENS}
        with start(deepened(build, folder, 2, blocks), **settings) as handler:
            before = gpu.count("capture")
            towers = [each.events for each in steps_for(gpu, handler, body) if isinstance(each.step, Encode)]
            captures += gpu.count("capture") - before
        syncs.append(sum(each["sync"] + each["upload"] for each in towers))
    return [
        Count("Graphs recorded after start-up", captures, 0),
        Count("Syncs in the vision tower for 16 pages", max(syncs), 64),
    ]


def draft_counts(gpu: SimulatedGpu, folder: Path) -> list[Count]:
    """A quarter of a batch, drafted with its own answers, would overfill the largest graph."""
    items = [{"prompt": f"Say {number}", "max_new_tokens": 24} for number in range(SEQUENCES // 4)]
    builds.qwen2_vl(folder / "quoting")
    with start(endless(folder / "quoting"), task=TASK, dtype="float32") as handler:
        before = gpu.count("capture")
        seen = steps_for(gpu, handler, {"inputs": with_drafts(items, handler({"inputs": items}))})
        captures = gpu.count("capture") - before
    decodes = [each for each in seen if isinstance(each.step, Decode)]
    drafted = [each.events for each in decodes if any(chunk.draft for chunk in each.step.chunks)]
    syncs = max(each.events["sync"] + each.events["upload"] for each in decodes)
    return [
        Count("Syncs in a decode step, among steps with drafts", syncs, 1),
        Count(
            "Launches outside the graph in a step with drafts", max(each["launch"] for each in drafted), 40
        ),
        Count("Steps with drafts that replay no graph", sum(not each["replay"] for each in drafted), 0),
        Count("Graphs recorded for drafts after start-up", captures, 0),
    ]


def measure(folder: Path) -> list[Count]:
    with SimulatedGpu() as gpu:
        groups = (decoder_counts, memory_counts, document_counts, draft_counts)
        return [count for each in groups for count in each(gpu, folder)]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        counts = measure(Path(folder))
    print(f"| Counted on the simulated L4, at {SEQUENCES} sequences | Count | Target |\n|---|---|---|")
    for count in counts:
        print(f"| {count.name} | {round(count.value, 2):,g} | {count.target:,g} |")
    return int(any(count.value > count.target for count in counts))


if __name__ == "__main__":
    sys.exit(main())

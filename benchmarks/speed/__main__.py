"""Run the contenders in turn on the same inputs, check that they agree, and print a table."""

import argparse
import pickle
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

from benchmarks.speed.floor import measure_limits
from benchmarks.speed.models import SHAPES, source_of
from benchmarks.speed.workloads import CPU, GPU, Maker, Workload

USUAL_MODELS = {
    "cpu": ["smolvlm", "qwen2-vl-2b", "qwen3-vl-2b", "qwen3.5-2b", "gemma3-4b", "glm-ocr", "qwen2-audio-7b"],
    "cuda": ["glm-ocr", "qwen2-vl-7b", "qwen3-vl-8b", "qwen3.5-9b", "gemma3-4b", "qwen2-audio-7b"],
}
EMBEDDERS = ("smolvlm", "qwen3-vl-2b", "qwen3-vl-8b")
SAME_COSINE = 0.9999
ROUNDED_COSINE = 0.99  # what a GPU must reach in 16 bits


class Worker:
    def __init__(self, python: str, name: str, source: str, task: str, device: str, log) -> None:
        began = time.time()
        command = [python, "-m", "benchmarks.speed.contenders", name, source, task, device]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        self.log, self.peak = log, 0
        self.start_up = {stage: moment - began for stage, moment in self._reply().items()}

    def ask(self, case, limits=None):
        pickle.dump((case, limits), self.process.stdin)
        self.process.stdin.flush()
        return self._reply()

    def _reply(self):
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            sys.exit(f"A contender stopped; see {self.log.name}")

    def close(self) -> None:
        self.process.communicate(pickle.dumps(None))


def agrees(ours, plain, cosine: float = SAME_COSINE) -> bool:
    return ours.strip() == plain.strip() if isinstance(ours, str) else bool(np.dot(ours, plain) >= cosine)


def is_sound(ours, plain, device: str) -> bool:
    """In 16 bits, rounding alone flips a random model's tokens: there the count is read, not enforced."""
    return (
        agrees(ours, plain)
        if device == "cpu"
        else isinstance(ours, str) or agrees(ours, plain, ROUNDED_COSINE)
    )


def measure(model: str, workload: Workload, workers: dict, limits: dict, options) -> bool:
    medium = "audio" if "audio" in model else "image"
    first, counted, *cases = (
        workload.make(Maker(f"{workload.title}{index}", medium)) for index in range(options.rounds + 2)
    )
    for worker in workers.values():  # not timed
        worker.ask(first)
    floor = workers["ours"].ask(counted, limits)
    seconds, same = {name: [] for name in workers}, {name: [] for name in workers}
    sound = []
    for index, case in enumerate(cases):
        replies = {name: workers[name].ask(case) for name in sorted(workers, reverse=index % 2 == 1)}
        pairs = zip(replies["ours"]["outputs"], replies["plain"]["outputs"], strict=True)
        sound += [is_sound(*pair, options.device) for pair in pairs]
        for name, reply in replies.items():
            workers[name].peak = reply["peak"]
            seconds[name].append(reply["seconds"])
            same[name] += [
                agrees(*pair) for pair in zip(reply["outputs"], replies["plain"]["outputs"], strict=True)
            ]
    ratios = {name: np.divide(seconds["plain"], seconds[name]) for name in workers}
    vllm = (
        f"{median(ratios['vllm']):.1f}x, {sum(same['vllm'])}/{len(same['vllm'])} same"
        if "vllm" in workers
        else "-"
    )
    print(
        f"| {model} | {workload.title} | {median(seconds['plain']):.2f} | {median(seconds['ours']):.2f} "
        f"| {median(ratios['ours']):.1f}x ({min(ratios['ours']):.1f}-{max(ratios['ours']):.1f}) "
        f"| {sum(same['ours'])}/{len(same['ours'])} | {floor / median(seconds['ours']):.0%} | {vllm} |",
        flush=True,
    )
    return all(sound)


def run(model: str, task: str, workloads: list[Workload], limits: dict, options) -> tuple[bool, str]:
    source = source_of(model, options.folder, full_size=options.device == "cuda")
    pythons = {"plain": sys.executable, "ours": sys.executable}
    if options.vllm_python and (task != "embed" or options.device == "cuda") and "audio" not in model:
        pythons["vllm"] = options.vllm_python
    with ExitStack() as stack:
        log, workers = stack.enter_context((options.folder / "contenders.log").open("a")), {}
        starts = {"plain": [], "ours": []}
        for name in list(starts) * (options.starts - 1):
            worker = Worker(sys.executable, name, source, task, options.device, log)
            worker.close()
            starts[name].append(worker.start_up)
        for name, python in pythons.items():
            workers[name] = Worker(python, name, source, task, options.device, log)
            stack.callback(workers[name].close)
        agreed = [measure(model, workload, workers, limits, options) for workload in workloads]
    plain, ours = (medians([workers[name].start_up, *earlier]) for name, earlier in starts.items())
    return all(agreed), (
        f"| {model}, {task} | {workers['plain'].peak / 1e9:.2f} | {workers['ours'].peak / 1e9:.2f} "
        f"| {plain['loaded']:.1f} | {plain['ready']:.1f} | {ours['ready']:.1f} "
        f"| {ours['ready'] / plain['ready']:.2f}x | {ours['packed']:.1f} |"
    )


def medians(records: list[dict]) -> dict:
    return {key: median(record[key] for record in records) for key in records[0]}


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--models", nargs="+", choices=["smolvlm", *SHAPES])
    parser.add_argument("--workloads", nargs="+", choices=[*CPU, *GPU])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--starts", type=int, default=3, help="how often start-up is timed")
    parser.add_argument(
        "--vllm-python", default=find_spec("vllm") and sys.executable, help="a Python that has vLLM"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir()) / "mmhandlers-benchmark",
        help="for built models",
    )
    return parser.parse_args()


def main() -> int:
    options = parse()
    options.folder.mkdir(parents=True, exist_ok=True)
    chosen = [(CPU | GPU)[name] for name in options.workloads or (CPU if options.device == "cpu" else GPU)]
    limits = measure_limits(options.device)
    machine = (
        torch.cuda.get_device_name()
        if options.device == "cuda"
        else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )
    print(f"{machine}: {limits['flops'] / 1e9:.0f} GFLOPS, {limits['bytes'] / 1e9:.0f} GB/s.", end=" ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Model | Workload | Plain, s | Ours, s | Ratio (range) | Same output | Share of limit | vLLM |")
    print("|---" * 8 + "|")
    results = []
    for model in options.models or USUAL_MODELS[options.device]:
        for task in ("embed", "chat", "ocr"):
            workloads = [each for each in chosen if each.task == task and model in (each.models or [model])]
            if workloads and (task != "embed" or model in EMBEDDERS):
                results.append(run(model, task, workloads, limits, options))
    print("\n| Model | Plain peak, GB | Our peak, GB | Plain loaded, s | Plain warm, s ", end="")
    print("| Ours warm, s | Ratio | Ours packed, s |")
    print("|---" * 8 + "|", *(line for _, line in results), sep="\n")
    return int(not all(agreed for agreed, _ in results))


sys.exit(main())

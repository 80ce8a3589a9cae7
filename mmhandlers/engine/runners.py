"""Choose the fastest runner that agrees with the plain one on this model and this machine."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Protocol

import torch

from mmhandlers.engine.cpu.fp16_linear import is_float32_on_cpu
from mmhandlers.engine.cpu.fused_layer import FusedLayer, can_fuse
from mmhandlers.engine.cpu.kv_cache import Slots
from mmhandlers.engine.cuda_graph import StaticSlots
from mmhandlers.engine.generate import PlainRunner
from mmhandlers.engine.packed import PackedRunner
from mmhandlers.engine.sequence import Row
from mmhandlers.media.parts import Message, Text
from mmhandlers.models.base import Model, Prompt
from mmhandlers.models.decoder import Decoder, fits
from mmhandlers.models.placement import free_on_gpu
from mmhandlers.settings import MB, Settings

logger = logging.getLogger(__name__)

CPU_BATCH_BYTES = 2_000 * MB
GPU_BATCH_SHARE = 1 / 3  # of the memory that is free after loading; growing the states briefly doubles them
PROBE_STEPS = 3  # the prompt, a step that records a graph, and one that only replays it
# Relative error of logits or vectors. Rounding stays well under it; a wrong position or mask does not.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.15}


class Runner(Protocol):
    active: list[Row]  # taken from the queue and not yet let go

    def step(self, waiting: deque[Row], most_rows: int) -> None: ...

    def reset(self) -> None:
        """Let go of every row, and of the memory held for them."""


def choose_runner(model: Model, settings: Settings) -> Runner:
    plain = PlainRunner(model, settings.batch_tokens)
    if not fits(model.network):
        logger.info("The fast path does not fit this model; it runs in plain batches.")
    elif settings.fast_path:
        model.decoder = model.make_decoder()
        reference = cache(lambda: _outputs(plain, model))
        for name, build in _candidates(model, model.decoder, settings):
            try:
                return _checked(reference(), build(), model)
            except Exception as error:
                logger.info("The start-up check raised.", exc_info=True)
                logger.warning(
                    "%s failed its start-up check and is turned off: %s: %s",
                    name,
                    type(error).__name__,
                    error,
                )
        model.decoder = None
    return plain


def _candidates(
    model: Model, decoder: Decoder, settings: Settings
) -> Iterator[tuple[str, Callable[[], Runner]]]:
    """The fastest first. The next is asked for only when the last has failed."""
    device = model.network.device
    usual = int(free_on_gpu(device) * GPU_BATCH_SHARE) or CPU_BATCH_BYTES
    batch_bytes = settings.batch_mb * MB if settings.batch_mb else usual
    layers = decoder.text.layers

    def packed(slots: Slots) -> Runner:
        return PackedRunner(model, slots, batch_bytes, settings)

    def lean() -> Runner:
        decoder.text.layers = torch.nn.ModuleList(map(FusedLayer, layers))
        return packed(Slots(decoder))

    # Quantised layers read values back to the host, which a graph cannot hold.
    if settings.cuda_graphs and device.type == "cuda" and not getattr(model.network, "is_quantized", False):
        yield "The CUDA graph path", lambda: packed(StaticSlots(decoder, batch_bytes // 4))
    if is_float32_on_cpu(model.network) and all(map(can_fuse, layers)):
        yield "The path of lean layers", lean
        decoder.text.layers = layers
    yield "The fast path", lambda: packed(Slots(decoder))


class _Probe(Row):
    """Records what the network gives, and goes on with tokens that do not depend on it."""

    def __init__(self, model: Model, prompt: Prompt) -> None:
        super().__init__(model, prompt, lambda: None)
        self.outputs: list[torch.Tensor] = []

    def advance(self, logits: torch.Tensor, best: int, is_finite: bool) -> None:
        self.outputs.append(logits.float().cpu().clone())
        self.accept_token(
            next(token for token in range(40 + len(self.tokens), 99) if token not in self.model.stop_ids)
        )

    def accept_vector(self, vector: torch.Tensor) -> None:
        self.outputs.append(vector.float().cpu())
        super().accept_vector(vector)


def _checked(expected: torch.Tensor, runner: Runner, model: Model) -> Runner:
    error = float((_outputs(runner, model) - expected).norm() / expected.norm().clamp(min=1))
    if not error <= TOLERANCE[model.network.dtype]:  # so that NaN fails too
        raise ValueError(f"its output is {error:.1%} from the plain path's")
    return runner


def _outputs(runner: Runner, model: Model) -> torch.Tensor:
    (job,) = model.warm_up_jobs()
    if model.network.device.type == "cpu" and model.answers_text:  # there, media would cost seconds
        job = replace(job, messages=(Message("user", (Text("Hello"),)),))
    prompt = model.encode(job)
    sampling = prompt.sampling and replace(prompt.sampling, max_new_tokens=PROBE_STEPS, stop=())
    probe = _Probe(model, replace(prompt, sampling=sampling))
    waiting = deque[Row]([probe])
    try:
        with torch.inference_mode():
            while not probe.done:
                runner.step(waiting, 1)
    finally:
        runner.reset()
    return torch.stack(probe.outputs)

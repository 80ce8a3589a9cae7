"""The machine's limit: the least time that the matrix products which mmhandlers ran could have taken."""

import time
from contextlib import ExitStack
from unittest import mock

import torch

from mmhandlers.engine.cpu.fp16_linear import Fp16Linear


def measure_limits(device: str) -> dict:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    side = 2048 if device == "cpu" else 8192
    linear = torch.nn.Linear(side, side, bias=False, device=device, dtype=dtype)
    inputs = torch.randn(side // 4, side, device=device, dtype=dtype)
    layers = [linear]
    if device == "cpu":
        layers.append(Fp16Linear(linear))
        layers[-1].pack()
    block = torch.ones(2**28, device=device)
    with torch.inference_mode():
        product = min(_best(lambda layer=layer: layer(inputs)) for layer in layers)
        return {"flops": 2 * inputs.numel() * side / product, "bytes": block.nbytes / _best(block.sum)}


def _best(work) -> float:
    times = []
    for _ in range(8):
        began = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - began)
    return min(times)


def floor_seconds(ours, case, limits: dict) -> float:
    """Each product needs its arithmetic, or the reading of its 16-bit weights, whichever is slower."""
    runner = ours.handler._service.engine.batching.runner
    total, is_in_decoder = 0.0, False
    text_weights = [
        layer.size if isinstance(layer, Fp16Linear) else layer.weight.numel()
        for layer in runner.decoder.text.modules()
        if isinstance(layer, Fp16Linear | torch.nn.Linear)
    ]

    def least(rows: int, count: int) -> float:
        return max(2 * rows * count / limits["flops"], 2 * count / limits["bytes"])

    def count_layer(layer, inputs, output) -> None:
        nonlocal total
        total += 0 if is_in_decoder else least(output[..., 0].numel(), inputs[0].shape[-1] * output.shape[-1])

    def count_step(step, forward=runner.forward):  # fused layers and replayed graphs call no hooks
        nonlocal total, is_in_decoder
        total += least(step.size, sum(text_weights))
        is_in_decoder = True
        hidden = forward(step)
        is_in_decoder = False
        return hidden

    with ExitStack() as stack:
        for layer in runner.model.network.modules():
            if isinstance(layer, Fp16Linear | torch.nn.Linear):
                stack.enter_context(layer.register_forward_hook(count_layer))
        stack.enter_context(mock.patch.object(runner, "forward", count_step))
        ours.answer(case)
    return total

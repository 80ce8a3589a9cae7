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
    engine = ours.handler._service.engine
    network, slots = engine.model.network, getattr(engine.runner, "slots", None)
    weights, total, is_decoding = {}, 0.0, False

    def least(rows: int, count: int) -> float:
        return max(2 * rows * count / limits["flops"], 2 * count / limits["bytes"])

    def count_layer(layer, inputs, output) -> None:
        nonlocal total
        weights[layer] = inputs[0].shape[-1] * output.shape[-1]
        total += 0 if is_decoding else least(output[..., 0].numel(), weights[layer])

    def counting(layer: Fp16Linear):  # lean layers call it past its hooks
        def multiply(inputs, packed, usual=layer._multiply):
            output = usual(inputs, packed)
            count_layer(layer, [inputs], output)
            return output

        return mock.patch.object(layer, "_multiply", multiply)

    def count_step(rows):  # by the step, since a replayed CUDA graph calls no hooks
        nonlocal total, is_decoding
        layers = (*slots.decoder.text.modules(), network.lm_head)
        total += least(len(rows), sum(weights.get(layer, 0) for layer in layers))
        is_decoding = True
        logits = type(slots).step(slots, rows)
        is_decoding = False
        return logits

    with ExitStack() as stack:
        for layer in network.modules():
            if isinstance(layer, Fp16Linear):
                stack.enter_context(counting(layer))
            elif isinstance(layer, torch.nn.Linear):
                stack.enter_context(layer.register_forward_hook(count_layer))
        if slots:
            stack.enter_context(mock.patch.object(slots, "step", count_step))
        ours.answer(case)
    return total

"""16-bit weights on a CPU give the same output before, while and after they are packed."""

import time
from unittest import mock

import pytest
import torch
import transformers as tf

from mmhandlers import EndpointHandler
from mmhandlers.engine.cpu import fused_layer
from mmhandlers.engine.cpu.fp16_linear import Fp16Linear
from mmhandlers.engine.engine import Engine
from tests.engine.builds import BUILDS, PLAIN, layers_of
from tests.inputs import (
    content_of,
    one_request,
)


def packed_share(handler):
    """Once the engine has been left alone for as long as it needs."""
    deadline = time.monotonic() + 120
    while handler._service.engine.packer.pending and time.monotonic() < deadline:
        time.sleep(0.01)
    layers = layers_of(handler, Fp16Linear)
    return sum(layer.packed is not None for layer in layers) / len(layers)


def in_16_bits(folder):
    """Also with norms and biases of their own: a fresh build's are all ones and zeros."""
    weights = folder / "backbone" if (folder / "backbone").is_dir() else folder
    network = getattr(tf, tf.AutoConfig.from_pretrained(weights).architectures[0]).from_pretrained(weights)
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    network.bfloat16().save_pretrained(folder / "rounded")
    (folder / "rounded" / "model.safetensors").replace(weights / "model.safetensors")
    return folder


def answers(handler, build):
    replies = handler({"inputs": [one_request(build, seed) for seed in range(4)]})
    return [content_of(reply) for reply in replies]


def about(expected):
    return [pytest.approx(each, abs=2e-5) for each in expected]


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("build", BUILDS)
def test_narrow_weights_change_no_output(tiny_copy, build, fast_path):
    folder = in_16_bits(tiny_copy(build))
    narrow = EndpointHandler(folder, fast_path=fast_path)
    assert (packed_share(narrow), layers_of(narrow, torch.nn.Linear)) == (1, [])
    assert bool(layers_of(narrow, fused_layer.FusedLayer)) == fast_path
    assert answers(narrow, build) == about(answers(EndpointHandler(folder, **PLAIN), build))


def test_start_up_packs_nothing_and_an_engine_that_is_never_idle_packs_all(tiny_copy, monkeypatch):
    folder = in_16_bits(tiny_copy("qwen3_vl"))
    expected = answers(EndpointHandler(folder, **PLAIN), "qwen3_vl")
    monkeypatch.setattr(Engine, "_has_packing", lambda _: False)
    busy = EndpointHandler(folder, cache_mb=0)
    assert all(layer.packed is None for layer in layers_of(busy, Fp16Linear))
    for _ in range(1000):  # each step earns packing as much time as it took
        assert answers(busy, "qwen3_vl") == about(expected)
        if not busy._service.engine.packer.pending:
            break
    assert all(layer.packed is not None for layer in layers_of(busy, Fp16Linear))


@pytest.mark.parametrize(
    "failing", [(torch.ops.quantized, "linear_prepack_fp16"), (Fp16Linear, "loses_nothing")]
)
def test_without_the_kernel_or_room_to_pack_weights_stay_wide(tiny_copy, failing):
    folder = in_16_bits(tiny_copy("qwen2_vl"))
    with mock.patch.object(*failing, side_effect=RuntimeError):
        wide = EndpointHandler(folder)
        assert packed_share(wide) == 0
    assert answers(wide, "qwen2_vl") == answers(EndpointHandler(folder, **PLAIN), "qwen2_vl")


def test_float32_weights_are_not_narrowed(handler):
    assert packed_share(handler("qwen2_vl")) == 0

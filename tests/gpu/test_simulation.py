"""Faults that a CPU forgives, planted one by one. The simulated GPU must catch each."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mmhandlers.engine.attention import varlen
from mmhandlers.engine.kernels import layer
from mmhandlers.engine.transfers import PinnedTransfers
from tests.simulated_gpu import CARDS, SimulatedGpu


@pytest.fixture
def card(request):
    with SimulatedGpu(CARDS[getattr(request, "param", "L4")], memory=10**7, cards=2) as gpu:
        yield gpu


def ones(*shape, device="cuda", dtype=torch.float16):
    return torch.ones(shape, device=device, dtype=dtype)


def recorded(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = work()
    return graph, output


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_tensor_on_another_device(card, other):
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + ones(2, device=other)


@pytest.mark.parametrize("work", [lambda values: int(values.max()), lambda _: torch.ones(1).cuda()])
def test_a_sync_or_an_upload_during_capture(card, work):
    values = ones(2)
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        recorded(lambda: work(values))


def test_a_python_value_frozen_into_a_graph(card):
    values, factors = ones(2), [2]
    graph, output = recorded(lambda: values * factors[0])
    factors[0] = 3
    values.fill_(5)
    graph.replay()
    assert output.tolist() == [10, 10]


def test_reading_what_a_capture_did_not_compute(card):
    values = ones(2)
    graph, output = recorded(lambda: values.add_(1) * 2)
    assert (output.isnan().all(), values.tolist()) == (True, [1, 1])
    graph.replay()
    assert (output.tolist(), values.tolist(), card.count("replayed")) == ([4, 4], [2, 2], 2)


def test_a_graph_that_outlives_its_memory(card):
    graph, _ = recorded(lambda values=[ones(2)]: values.pop() * 2)  # noqa: B008
    with pytest.raises(RuntimeError, match="memory that it uses was freed"):
        graph.replay()


def test_memory_that_was_never_written(card):
    assert torch.empty(2, device="cuda").isnan().all()


def test_a_leak_fills_the_card(card):
    for _ in range(10):
        ones(10**6)
    with pytest.raises(torch.OutOfMemoryError):
        [ones(10**6) for _ in range(10)]


def test_a_sync_is_counted_at_its_line(card):
    ones(2).cpu()
    ((site, count),) = card.sites("sync").items()
    assert (site.partition(":")[0], count) == ("test_simulation.py", 1)


@pytest.mark.parametrize(
    "fault",
    [
        lambda: torch.multinomial(ones(2, dtype=torch.float32) * torch.nan, 1),
        lambda: ones(2).index_copy_(0, 5 * ones(1, dtype=torch.long), ones(1)),
    ],
)
def test_a_failed_kernel_breaks_every_later_call(card, fault):
    with pytest.raises((IndexError, RuntimeError)):
        fault()
    with pytest.raises(RuntimeError, match="device-side assert"):
        ones(1)


def test_reading_a_download_before_its_own_event(card):
    buffers, events = (
        [torch.empty(1, pin_memory=True) for _ in range(2)],
        [torch.cuda.Event() for _ in range(2)],
    )
    for buffer, event in zip(buffers, events, strict=True):
        buffer.copy_(ones(1), non_blocking=True)
        event.record()
    events[0].synchronize()
    assert [bool(buffer == 1) for buffer in buffers] == [True, False]


def test_writing_pinned_memory_while_it_is_uploaded(card):
    PinnedTransfers(torch.device("cuda")).upload(np.ones(2))
    assert (card.count("upload"), card.count("launch")) == (0, 1)
    buffer = torch.ones(2).pin_memory()
    buffer.to("cuda", non_blocking=True)
    buffer.zero_()
    with pytest.raises(RuntimeError, match="written again"):
        torch.cuda.synchronize()


def test_triton_on_a_card_that_is_not_the_current_one(card):
    gate = ones(1, 4, device="cuda:1")
    with pytest.raises(RuntimeError, match="current card"):
        layer.silu_and_multiply(gate, gate)
    card.events.clear()
    with torch.cuda.device(1):
        layer.silu_and_multiply(gate, gate)
    assert card.count("launch") == 1


def test_a_strided_tensor_for_a_kernel_that_reads_it_as_dense(card):
    with pytest.raises(RuntimeError, match="strided"):
        layer.add_rms_norm(ones(2, 4), ones(4, 2).T, ones(4), None, 1e-6)


def attend(size=16, dtype=torch.float16, key_heads=2, queries=3, starts=torch.int32):
    bounds = torch.tensor([[0, 3], [0, 3]], dtype=starts).cuda()
    query, key = ones(3, 2, size, dtype=dtype), ones(3, key_heads, size, dtype=dtype)
    return varlen.builtin_attention(query, key, key, varlen.Lengths([queries], [3], bounds), True, 1.0)


@pytest.mark.parametrize(
    ("card", "uses_flash", "arguments", "message"),
    [
        ("T4", True, {}, "Ampere"),
        ("L4", True, {"dtype": torch.float32}, "fp16 and bf16"),
        ("L4", True, {"size": 512}, "up to 256"),
        ("L4", True, {"size": 12}, "aligned"),
        ("L4", True, {"starts": torch.int64}, "int32"),
        ("T4", False, {"dtype": torch.bfloat16}, "bfloat16"),
        ("T4", False, {"key_heads": 1}, "differ in heads"),
    ],
    indirect=["card"],
)
def test_an_attention_operator_that_the_card_refuses(card, monkeypatch, uses_flash, arguments, message):
    monkeypatch.setattr(varlen, "has_flash_attention", lambda *_: uses_flash)
    monkeypatch.setattr(varlen, "_for_each_head", lambda states, _: states)
    with pytest.raises(RuntimeError, match=message):
        attend(**arguments)


def test_a_sequence_longer_than_the_operator_was_told(card):
    assert (attend().isnan().any(), attend(queries=2).isnan().all()) == (False, True)


@pytest.mark.parametrize(
    ("card", "kernel"), [("T4", "math"), ("L4", "flash"), ("H100", "cudnn")], indirect=["card"]
)
def test_shared_key_heads_take_the_cards_own_kernel(card, kernel):
    scaled_dot_product_attention(ones(1, 4, 3, 16), ones(1, 2, 3, 16), ones(1, 2, 3, 16), enable_gqa=True)
    assert card.count(kernel) == 1

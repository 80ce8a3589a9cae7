"""The dtype that a family gets on each card, and doctor's advice about it."""

import re

import pytest

from mmhandlers.models.qwen2_vl import Qwen2VL
from tests.cli.commands import command
from tests.inputs import content_of, one_request
from tests.simulated_gpu import CARDS, SimulatedGpu


@pytest.fixture
def start(on_gpu, caplog):
    """start("T4") answers a request with Qwen2-VL on that card, and gives the dtype that it ran in."""

    def run(card, task="ocr", dtype="auto"):
        with (
            SimulatedGpu(CARDS[card]),
            on_gpu("qwen2_vl", task=task, dtype=dtype, fast_path=False) as handler,
        ):
            assert content_of(handler(one_request("qwen2_vl"))).startswith("B")
        return re.findall(r"Ready: .* dtype=(\w+)", caplog.text)[-1]

    return run


@pytest.mark.parametrize(("card", "dtype"), [("L4", "bfloat16"), ("T4", "float16")])
def test_qwen2_vl_overrules_the_float16_of_ocr_where_it_can(start, caplog, card, dtype):
    assert start(card) == dtype
    assert "MMHANDLERS_DTYPE" not in caplog.text


@pytest.mark.parametrize(
    ("float16", "card", "dtype", "said"),
    [
        ("safe", "T4", "float16", "fits is nvidia-t4"),
        ("untried", "T4", "float16", "On nvidia-t4 it runs in float16"),
        ("risky", "L4", "bfloat16", "has bfloat16 is nvidia-l4"),
        ("broken", "L4", "bfloat16", "has bfloat16 is nvidia-l4"),
    ],
)
def test_what_doctor_says_of_its_card_is_what_runs(start, tiny_copy, monkeypatch, float16, card, dtype, said):
    monkeypatch.setattr(Qwen2VL, "float16", float16)
    folder = tiny_copy("qwen2_vl")
    command("pack", folder, "--task", "ocr")
    assert said in command("doctor", folder)[1]
    assert start(card) == dtype


def test_a_broken_family_gets_float16_only_by_hand_and_with_a_warning(start, tiny_copy, monkeypatch, caplog):
    monkeypatch.setattr(Qwen2VL, "float16", "broken")
    assert start("T4") == "bfloat16"
    assert re.search("WARNING.*emulates bfloat16.*use an L4", caplog.text) and "overflows" not in caplog.text
    assert start("L4", dtype="float16") == "float16"
    assert re.search("WARNING.*overflows in float16.*Remove MMHANDLERS_DTYPE", caplog.text)
    folder = tiny_copy("qwen2_vl")
    command("pack", folder, "--set", "dtype=float16")
    assert "warning: In float16 this model will overflow" in command("doctor", folder)[1]

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mmhandlers.engine.attention import varlen
from mmhandlers.engine.startup.probes import TIGHT, compare
from tests.inputs import one_request

ROOT = Path(__file__).parents[2]


def lines_of(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_under_the_interpreter_the_kernels_agree_with_torch():
    assert lines_of("-m", "tests.gpu.kernel_cases", TRITON_INTERPRET="1") == [
        "15 agree in fp32",
        "15 agree in fp16",
    ]


def test_the_kernels_compile_for_every_card(tmp_path):
    lines = lines_of("-m", "tests.gpu.kernel_cases", TRITON_CACHE_DIR=str(tmp_path))
    assert {line.partition(" in ")[0] for line in lines} == {
        f"6 compile for sm_{card}" for card in (75, 80, 89, 90)
    }


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", TIGHT, ids=str)
def test_on_a_real_gpu_the_kernels_agree_with_torch(gpu, dtype):
    if gpu or (dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("needs a real GPU that has this dtype")
    from tests.gpu.kernel_cases import check

    assert check(dtype, "cuda") == 15


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("gpu", "dtype"), [("T4", torch.float32), ("T4", torch.float16), ("L4", torch.float16)], indirect=["gpu"]
)
@pytest.mark.parametrize(
    ("queries", "keys", "causal"),
    [([5, 1, 70], [5, 33, 200], True), ([1, 1], [9, 40], True), ([64, 7], [64, 7], False)],
)
@pytest.mark.parametrize("window", [20, 2**30])
def test_the_built_in_attention_agrees_with_its_twin(dtype, queries, keys, causal, window):
    query = torch.randn(sum(queries), 14, 80, device="cuda", dtype=dtype)
    key, value = torch.randn(2, sum(keys), 2, 80, device="cuda", dtype=dtype)
    lengths = varlen.Lengths.of(queries, keys, lambda values: torch.from_numpy(values).cuda())
    found, expected = (
        each(query, key, value, lengths, causal, 0.1, window)
        for each in (varlen.builtin_attention, varlen.serial_attention)
    )
    compare(found, expected, TIGHT[dtype], "attention")


@pytest.mark.parametrize("has_flash", [True, False])
def test_this_torch_takes_our_arguments_for_its_private_operators(monkeypatch, has_flash):
    monkeypatch.setattr(varlen, "has_flash_attention", lambda *_: has_flash)
    query, key = (torch.empty(12, heads, 64, device="meta", dtype=torch.float16) for heads in (4, 2))
    lengths = varlen.Lengths.of([5, 7], [5, 7], lambda values: torch.from_numpy(np.array(values)).to("meta"))
    for window in (3, 100):
        assert varlen.builtin_attention(query, key, key, lengths, True, 0.1, window).shape == query.shape


def test_a_cpu_never_imports_our_kernels(tiny):
    script = (
        f"import sys, mmhandlers; mmhandlers.EndpointHandler(sys.argv[1])({one_request('qwen2_vl')});"
        "print(*sorted(name for name in sys.modules if name.startswith('mmhandlers.engine.kernels.')))"
    )
    assert lines_of("-c", script, tiny("qwen2_vl")) == [
        " ".join(f"mmhandlers.engine.kernels.{name}" for name in ("delta_twin", "table", "twins"))
    ]

"""Importing bitsandbytes must not fetch code from the Hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as tf

VISION = tf.AutoModelForImageTextToText

# A module is imported once, so each load gets a fork of a process that has not met bitsandbytes.
LOAD_EACH = """
import ctypes, json, os, sys, types
from mmhandlers import EndpointHandler

loads = json.loads(sys.argv[1])
EndpointHandler(loads[0][0]).close()  # the forks share its imports
assert "bitsandbytes" not in sys.modules
ctypes.CDLL.has_avx512bf16_cpu = lambda library: True  # the kind of CPU that it fetches a kernel for
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
calls = []
kernels.get_kernel = lambda name, **options: calls.append(name)
for folder, settings in loads:
    if os.fork() == 0:
        EndpointHandler(folder, **settings)
        seen = [calls, "bitsandbytes" in sys.modules, sys.modules["kernels"] is kernels]
        print(json.dumps(seen), flush=True)
        os._exit(0)
    os.wait()
"""


def test_bitsandbytes_fetches_no_code(tiny, tmp_path):
    pytest.importorskip("bitsandbytes")
    from peft import LoraConfig, get_peft_model

    base, adapter, stored = tiny("qwen2_vl"), tmp_path / "adapter", tmp_path / "stored"
    get_peft_model(VISION.from_pretrained(base), LoraConfig(target_modules=["v_proj"])).save_pretrained(
        adapter
    )
    int8 = tf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["model.visual", "lm_head"])
    VISION.from_pretrained(base, quantization_config=int8, device_map="cpu").save_pretrained(stored)
    tf.AutoProcessor.from_pretrained(base).save_pretrained(stored)
    loads = [(str(base), {"quantize": "int8"}), (str(stored), {}), (str(adapter), {})]
    done = subprocess.run(
        [sys.executable, "-c", LOAD_EACH, json.dumps(loads)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},  # a fork has no pool of threads
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.splitlines() == ["[[], true, true]"] * len(loads), done.stderr
    assert "kernels-community" not in done.stderr

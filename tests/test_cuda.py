import numpy as np
import pytest
import torch

from mmhandlers import EndpointHandler
from mmhandlers.engine.cuda_graph import StaticSlots
from tests.inputs import content_of, one_request

pytestmark = pytest.mark.cuda

BUILDS = [
    "qwen3_vl_embedding",
    "clip",
    "qwen2_vl",
    "qwen3_vl",
    "idefics3",
    "llava",
    "projector",
    "qwen2_audio",
    "glm_ocr",
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("build", BUILDS)
def test_every_task_answers_like_the_cpu(handler, tiny, build, dtype):
    on_gpu = EndpointHandler(tiny(build), device="cuda", dtype=dtype)
    network = on_gpu._service.engine.model.network
    assert (network.device.type, network.dtype) == ("cuda", getattr(torch, dtype))
    body = {"inputs": [one_request(build, seed) for seed in range(8)]}
    results, expected = ([content_of(reply) for reply in each(body)] for each in (on_gpu, handler(build)))
    if isinstance(results[0], list):
        assert min(np.dot(*pair) for pair in zip(results, expected, strict=True)) > 0.98
    else:
        # Rounding can flip a word of a random model, and then all that follow: compare first words.
        assert all(8 <= len(text.split()) <= 12 for text in results)
        assert (
            sum(ours.split()[0] == theirs.split()[0] for ours, theirs in zip(results, expected, strict=True))
            >= 5
        )


@pytest.mark.parametrize("build", ["qwen2_vl", "qwen3_vl", "idefics3", "projector", "qwen2_audio", "glm_ocr"])
def test_graphs_pass_their_check_and_change_no_output(tiny, build):
    graphs, plain = (
        EndpointHandler(tiny(build), device="cuda", dtype="float32", fast_path=on) for on in (True, False)
    )
    assert type(graphs._service.engine.runner.slots) is StaticSlots
    for count in (1, 5, 2, 5):  # new shapes are recorded, and old ones replayed
        body = {"inputs": [one_request(build, count + seed) for seed in range(count)]}
        assert graphs(body) == plain(body)


@pytest.mark.parametrize(
    ("build", "prefers_float16"), [("qwen2_vl", False), ("glm_ocr", True), ("qwen2_audio", True)]
)
def test_the_default_dtype(tiny, build, prefers_float16):
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0)
    expected = torch.bfloat16 if has_bf16 and not prefers_float16 else torch.float16
    assert EndpointHandler(tiny(build), device="auto")._service.engine.model.network.dtype == expected

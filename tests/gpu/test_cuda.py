"""Every task on the CUDA path: on a real GPU where there is one, else on simulated cards."""

from functools import cache

import numpy as np
import pytest
import torch

from mmhandlers import EndpointHandler
from tests.engine.builds import PLAIN
from tests.gpu.helpers import levers_of, levers_on
from tests.inputs import content_of, one_request, picture, user

pytestmark = pytest.mark.cuda

BUILDS = [
    "qwen3_vl_embedding",
    "clip",
    "qwen2_vl",
    "qwen3_vl",
    "idefics3",
    "gemma4",
    "projector",
    "qwen2_audio",
    "glm_ocr",
]
CARDS_AND_DTYPES = [("T4", "float16"), ("L4", "float32"), ("H100", "bfloat16")]


def eight(build):
    return {"inputs": [one_request(build, seed) for seed in range(8)]}


@cache
def on_the_cpu(tiny, build):
    with EndpointHandler(tiny(build)) as handler:
        return [content_of(reply) for reply in handler(eight(build))]


@pytest.mark.parametrize(("gpu", "dtype"), CARDS_AND_DTYPES, indirect=["gpu"])
@pytest.mark.parametrize("build", BUILDS)
def test_every_task_answers_like_the_cpu(on_gpu, tiny, gpu, caplog, build, dtype):
    expected, handler = on_the_cpu(tiny, build), on_gpu(build, dtype=dtype)
    network = handler._service.engine.model.network
    assert (network.device.type, network.dtype) == ("cuda", getattr(torch, dtype))
    assert levers_on(caplog) == levers_of(build)
    assert "start-up check" not in caplog.text
    results = [content_of(reply) for reply in handler(eight(build))]
    if isinstance(results[0], list):
        assert min(np.dot(*pair) for pair in zip(results, expected, strict=True)) > 0.98
    else:
        # Rounding can flip a word of a random model, and then all that follow: compare first words.
        assert all(8 <= len(text.split()) <= 12 for text in results)
        assert (
            sum(ours.split()[0] == theirs.split()[0] for ours, theirs in zip(results, expected, strict=True))
            >= 5
        )
    if gpu:  # the first holds every score at once, and the second builds a plan for each length
        assert not gpu.sites("math") + gpu.sites("cudnn")


@pytest.mark.parametrize("build", ["qwen2_vl", "qwen3_vl", "idefics3", "projector", "qwen2_audio", "glm_ocr"])
def test_graphs_pass_their_check_and_change_no_output(on_gpu, caplog, build):
    graphs, plain = (on_gpu(build, fast_path=on) for on in (True, False))
    assert "cuda_graphs" in levers_on(caplog)
    for count in (1, 5, 2, 5):
        body = {"inputs": [one_request(build, count + seed) for seed in range(count)]}
        assert graphs(body) == plain(body)


@pytest.mark.parametrize(
    ("build", "names"),
    [
        ("qwen3_vl_embedding", ["photo_elephant.jpg", "photo_pug.heic", "video_paris.mp4"]),
        ("qwen2_5_vl", ["photo_rocket.jpg", "exif_6_waterfall.jpg", "video_paris.mp4"]),
        ("projector", ["photo_grapefruit.jpg", "cmyk.jpg"]),
        ("qwen2_audio", ["speech_jfk.mp3", "speech_phone.amr"]),
        ("glm_ocr", ["article_5pages.pdf", "fax_3pages.tiff", "invoice.pdf"]),
    ],
)
def test_real_files_get_the_plain_paths_text_and_vectors(on_gpu, tiny, samples, caplog, build, names):
    def results(handler):
        options = {} if "embedding" in build else {"temperature": 0}
        files = ({"type": "file", "file": (samples / name).read_bytes()} for name in names)
        items = [{"messages": [user(file, "What?")], **options} for file in files]
        return [content_of(reply) for reply in handler({"inputs": items})]

    with EndpointHandler(tiny(build), **PLAIN, max_pixels=100_000) as plain:
        expected = [pytest.approx(each, abs=1e-4) for each in results(plain)]
    assert results(on_gpu(build, max_pixels=100_000)) == expected
    assert levers_on(caplog) == levers_of(build)


def test_a_reranker_scores_like_the_cpu(on_gpu, tiny, caplog):
    body = {"query": "red shoes", "documents": ["a red shoe", "a lamp", {"image": picture()}]}
    with EndpointHandler(tiny("qwen3_vl_reranker")) as plain:
        expected = [pytest.approx(each, abs=1e-4) for each in plain(body)["results"]]
    assert on_gpu("qwen3_vl_reranker")(body)["results"] == expected
    assert levers_on(caplog) == levers_of("qwen3_vl_reranker")


@pytest.mark.parametrize("gpu", ["T4", "L4"], indirect=True)
@pytest.mark.parametrize(
    ("build", "prefers_float16"), [("qwen2_vl", False), ("glm_ocr", True), ("qwen2_audio", True)]
)
def test_the_default_dtype(on_gpu, build, prefers_float16):
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0)
    expected = torch.bfloat16 if has_bf16 and not prefers_float16 else torch.float16
    handler = on_gpu(build, device="auto", dtype="auto", fast_path=False)
    assert handler._service.engine.model.network.dtype == expected

"""Values recorded from the code that the checkpoints were trained with."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from mmhandlers import EndpointHandler
from mmhandlers.engine.answers import TextAnswer
from mmhandlers.models.laguna.tiles import choose_grid, cut_tiles
from tests.inputs import b64
from tests.spy import inputs_for

CHECKPOINTS = [
    "pil_mlp",
    "pil_resampler_lora",
    "pil_defaults",
    pytest.param("smol_pil_mlp", marks=pytest.mark.download),
    pytest.param("smol_siglip_resampler", marks=pytest.mark.download),
]


def test_tiling(golden):
    for case in json.loads((golden / "tiling.json").read_text()):
        shape = (case["width"], case["height"], case["max_tiles"])
        assert list(choose_grid(*shape)) == case["grid"]
        assert [list(tile.box) for tile in cut_tiles(*shape)] == case["boxes"]
        np.testing.assert_allclose(
            [tile.position for tile in cut_tiles(*shape)], case["positions"], atol=1e-6
        )


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_requests(golden, checkpoint, monkeypatch):
    monkeypatch.chdir(golden)
    handler = EndpointHandler(f"checkpoints/{checkpoint}")
    cases = [
        case
        for case in json.loads((golden / "expected.json").read_text())
        if case["model_dir"].endswith(f"/{checkpoint}")
    ]
    bodies = [
        {"image": b64(Image.open(case["image"]).convert("RGB"))}
        | {key: case[key] for key in ("question", "context", "max_new_tokens")}
        for case in cases
    ]
    assert cases
    for case, body, batched in zip(cases, bodies, handler({"inputs": bodies}), strict=True):
        with mock.patch.object(
            TextAnswer, "accept_token", autospec=True, side_effect=TextAnswer.accept_token
        ) as accept:
            reply = handler({"inputs": body})
        assert [call.args[1] for call in accept.call_args_list] == case["answer_ids"]
        assert reply == batched
        assert {key: reply[key] for key in reply.keys() - {"warnings"}} == case["response"]
        check_arrays(handler._service.engine.model, inputs_for(handler, body), case, np.load("expected.npz"))


@torch.inference_mode()
def check_arrays(model, inputs, case, arrays):
    (embeddings,) = model.visual_embeddings(inputs)
    assert inputs["input_ids"][0, len(embeddings) :].tolist() == case["prompt_ids"]
    np.testing.assert_allclose(inputs["tile_positions"], case["positions"], atol=1e-6)
    expected = arrays[f"{case['name']}.embeddings"]
    if "siglip" in case["name"]:  # depends on the image processor's resize backend
        assert np.linalg.norm(embeddings.numpy() - expected) < 0.02 * np.linalg.norm(expected)
    else:
        features = model.features({name: inputs[name] for name in ("statistics", "tile_positions")})
        np.testing.assert_allclose(features, arrays[f"{case['name']}.features"], rtol=0, atol=1e-5)
        np.testing.assert_allclose(embeddings, expected, rtol=0, atol=1e-4)

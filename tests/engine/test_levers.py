"""Every lever gives the plain path's output, whatever came before and whatever shares the batch."""

from concurrent.futures import wait
from unittest import mock

import pytest
import torch

from mmhandlers import EndpointHandler
from mmhandlers.engine.cpu import attention, fused_layer
from mmhandlers.engine.cpu.kv_cache import ContiguousKVCache
from mmhandlers.engine.startup import batching
from mmhandlers.network.decoder import Decoder
from tests.engine.builds import BUILDS, PLAIN, is_fast, layers_of
from tests.engine.traffic import assert_same_results, traffic
from tests.inputs import (
    b64,
    edit_json,
    one_request,
    picture,
    saved,
)
from tests.spy import prompts_for

LEVERS = {
    "all": {},
    "padded batches": {"fast_path": False},
    "no cache": {"cache_mb": 0},
    "small cache": {"cache_mb": 1},
    "rows take turns": {"batch_size": 2, "batch_tokens": 200},
    "little memory": {"batch_mb": 1},
    "transformers' layers": {},
}


@pytest.fixture(scope="module", params=BUILDS)
def recorded(request, tiny):
    settings = {"task": "vl-chat"} if request.param == "glm_ocr" else {}
    plain = EndpointHandler(tiny(request.param), **PLAIN, **settings)
    return tiny(request.param), settings, list(traffic(request.param, plain))


@pytest.mark.parametrize("lever", LEVERS)
def test_a_lever_changes_no_output(recorded, lever, monkeypatch):
    folder, settings, batches = recorded
    if lever == "transformers' layers":
        monkeypatch.setattr(batching, "can_fuse", lambda *_: False)
    handler = EndpointHandler(folder, **settings, **LEVERS[lever])
    assert is_fast(handler) == (lever != "padded batches")
    is_fused = lever not in ("transformers' layers", "padded batches")
    assert bool(layers_of(handler, fused_layer.FusedLayer)) == is_fused
    assert_same_results(handler, batches)


def work_for(handler, body):
    """How many media were encoded, and how many tokens each pass of the decoder took."""
    with (
        mock.patch.object(Decoder, "features", autospec=True, side_effect=Decoder.features) as features,
        mock.patch.object(Decoder, "run", autospec=True, side_effect=Decoder.run) as run,
    ):
        handler(body)
    return features.call_count, [call.args[1][0, ..., 0].numel() for call in run.call_args_list]


def test_nothing_is_computed_twice(tiny):
    chat = EndpointHandler(tiny("qwen2_vl"))
    ask = {"image": b64(picture(9, (560, 560))), "max_new_tokens": 1}
    encoded, (first, others) = work_for(chat, [ask | {"prompt": f"{number}?"} for number in range(5)])
    assert (encoded, first > 400, others < 40) == (1, True, True)
    encoded, (follow_up,) = work_for(chat, ask | {"prompt": "And?"})
    assert (encoded, follow_up < 15) == (0, True)
    encoded, (other_opening,) = work_for(chat, ask | {"system": "Be brief."})
    assert (encoded, other_opening > 400) == (0, True)


def test_the_off_switch_keeps_nothing(handler):
    chat, body = handler("qwen2_vl", cache_mb=0), one_request("qwen2_vl")
    assert work_for(chat, body) == work_for(chat, body)
    assert chat._service.engine.builder.visuals.cache.nbytes == 0


def test_finished_rows_leave_and_waiting_ones_join(handler):
    items = [{"prompt": "a", "max_new_tokens": limit} for limit in (6, 2, 3)]
    chat = handler("qwen2_vl", cache_mb=0, batch_size=2)
    submit = chat._service.engine.submit  # all at once, or the third could come late
    _, passes = work_for(lambda prompts: wait(submit(prompts, lambda: None)), prompts_for(chat, items))
    assert [tokens if tokens <= 2 else "prompt" for tokens in passes] == ["prompt", 2, "prompt", 2, 2, 1, 1]


def test_a_fast_path_that_disagrees_steps_aside(tiny, handler, monkeypatch, caplog):
    attend = attention.ContiguousDecode.attend
    monkeypatch.setattr(attention.ContiguousDecode, "attend", lambda *arguments: attend(*arguments).flip(2))
    chat = EndpointHandler(tiny("qwen2_vl"))
    assert "failed its start-up check" in caplog.text
    monkeypatch.undo()
    assert chat(one_request("qwen2_vl")) == handler("qwen2_vl")(one_request("qwen2_vl"))


@pytest.mark.parametrize("turn", [lambda _, turned: torch.eye(turned), mock.Mock(side_effect=AttributeError)])
def test_fused_layers_that_disagree_or_cannot_be_built_step_aside(tiny, handler, monkeypatch, caplog, turn):
    expected = handler("qwen2_vl")(one_request("qwen2_vl"))
    monkeypatch.setattr(fused_layer._Attention, "_quarter_turn", turn)
    chat = EndpointHandler(tiny("qwen2_vl"))
    assert "fused layers failed its start-up check" in caplog.text
    assert (is_fast(chat), layers_of(chat, fused_layer.FusedLayer)) == (True, [])
    assert chat(one_request("qwen2_vl")) == expected


def test_memory_that_was_never_written_is_never_read(tiny, handler, monkeypatch):
    blank = ContiguousKVCache.blank
    monkeypatch.setattr(ContiguousKVCache, "blank", lambda *arguments: blank(*arguments).fill_(torch.nan))
    items = [
        {"prompt": "Why? " * count, "max_new_tokens": limit}
        for count, limit in ((1, 300), (9, 5), (4, 280), (2, 9))
    ]
    expected = handler("qwen2_vl", **PLAIN)(items)
    chat = EndpointHandler(tiny("qwen2_vl"), batch_size=3)
    assert chat(items) == expected


def test_a_model_that_does_not_fit_takes_the_plain_path(tiny_copy, handler):
    folder = tiny_copy("qwen2_vl")
    edit_json(folder / "generation_config.json", lambda config: config.update(no_repeat_ngram_size=3))
    for each in (EndpointHandler(folder), handler("gemma4")):
        assert not is_fast(each)


def test_jpeg_drafts_are_off_unless_asked_for_and_then_close(handler):
    body = {"image": saved(picture(0, (2000, 1500)), "JPEG"), "max_image_side": 256, "details": True}
    exact, draft = (handler("qwen3_vl_embedding", jpeg_draft=on)(body) for on in (False, True))
    assert handler("qwen3_vl_embedding")(body)["fingerprint"] == exact["fingerprint"] != draft["fingerprint"]
    assert exact["given"] == draft["given"]
    assert 0.99 < torch.tensor(exact["embedding"]) @ torch.tensor(draft["embedding"]) < 0.999999

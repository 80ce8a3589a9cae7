"""Every lever gives the plain path's output, whatever came before and whatever shares the batch."""

import random
from unittest import mock

import pytest
import torch
from mmhandlers.engine.packed import PackedRunner

from mmhandlers import EndpointHandler
from mmhandlers.engine.cpu import attention, fused_layer
from mmhandlers.engine.cpu.kv_cache import Slots
from mmhandlers.engine.cuda_graph import StaticSlots
from mmhandlers.engine.generate import PlainRunner
from mmhandlers.models.decoder import Decoder
from tests.engine.builds import BUILDS, PLAIN, layers_of
from tests.inputs import (
    b64,
    content_of,
    edit_json,
    image_part,
    one_request,
    picture,
    saved,
    sound,
    uri,
    user,
    wav,
)

LEVERS = {
    "all": {},
    "padded batches": {"fast_path": False},
    "no cache": {"cache_mb": 0},
    "small cache": {"cache_mb": 1},
    "rows take turns": {"batch_size": 2, "batch_tokens": 200},
    "little memory": {"batch_mb": 1},
    "transformers' layers": {},
    "static shapes": {"batch_size": 5},
}


def medium(build, rng):
    seed = rng.randrange(3)
    if build == "qwen2_audio":
        return {"type": "audio", "audio": b64(wav(sound(seed, 0.5 + seed)))}
    if build.startswith("qwen") and rng.random() < 0.25:  # more steps in time than in height or width
        return {
            "type": "video",
            "video": [uri(picture(seed))] * 24,
            "max_pixels": 4096,
            "fps": rng.choice([1, 4]),
        }
    return image_part(picture(seed, (100 + 60 * seed, 120)), max_pixels=rng.choice([None, 9000]))


def traffic(build, plain):
    """Batches of new and continued conversations over a few media, each with the plain path's results."""
    rng, conversations = random.Random(build), [[]]
    for _ in range(6):
        items = []
        for _ in range(rng.choice([1, 2, 6])):
            earlier = rng.choice([[], rng.choice(conversations)])
            media = [
                medium(build, rng)
                for _ in range(rng.choice([1, 1, 2] if build == "projector" else [0, 1, 2]))
            ]
            turn = user(*media, rng.choice(["What is it?", "What is there?", "Why? " * 12]))
            sampling = rng.choice(
                [
                    {"temperature": 0},
                    {"temperature": 1, "seed": 7},
                    {"temperature": 0, "repetition_penalty": 2},
                ]
            )
            items.append({"messages": [*earlier, turn], "max_new_tokens": rng.choice([1, 5, 20]), **sampling})
        results = [content_of(reply) for reply in plain({"inputs": items})]
        answered = [(item, text) for item, text in zip(items, results, strict=True) if isinstance(text, str)]
        conversations += [
            [*item["messages"], {"role": "assistant", "content": text}] for item, text in answered
        ]
        yield items, results


@pytest.fixture(scope="module", params=BUILDS)
def recorded(request, tiny):
    settings = {"task": "vl-chat"} if request.param == "glm_ocr" else {}
    plain = EndpointHandler(tiny(request.param), **PLAIN, **settings)
    return tiny(request.param), settings, list(traffic(request.param, plain))


@pytest.mark.parametrize("lever", LEVERS)
def test_a_lever_changes_no_output(recorded, lever, monkeypatch):
    folder, settings, batches = recorded
    as_on_a_gpu = lever in ("transformers' layers", "static shapes")
    if as_on_a_gpu:
        monkeypatch.setattr(fused_layer, "FITTING_LAYERS", ())
    handler = EndpointHandler(folder, **settings, **LEVERS[lever])
    runner = handler._service.engine.runner
    assert type(runner) is (PlainRunner if lever == "padded batches" else PackedRunner)
    assert bool(layers_of(handler, fused_layer.FusedLayer)) == (not as_on_a_gpu and lever != "padded batches")
    if lever == "static shapes":
        runner.slots = StaticSlots(runner.decoder, kept_bytes=10**7)
    for items, expected in batches:
        results = [content_of(reply) for reply in handler({"inputs": items})]
        assert results == [pytest.approx(result, abs=2e-5) for result in expected]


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
    assert chat._service.engine.model.visuals.cache.nbytes == 0


def test_finished_rows_leave_and_waiting_ones_join(handler):
    items = [{"prompt": "a", "max_new_tokens": limit} for limit in (6, 2, 3)]
    _, passes = work_for(handler("qwen2_vl", cache_mb=0, batch_size=2), items)
    assert [tokens if tokens <= 2 else "prompt" for tokens in passes] == ["prompt", 2, "prompt", 2, 2, 1, 1]


def test_a_fast_path_that_disagrees_steps_aside(tiny, handler, monkeypatch, caplog):
    attend = attention.Decode.attend
    monkeypatch.setattr(attention.Decode, "attend", lambda *arguments: attend(*arguments).flip(2))
    chat = EndpointHandler(tiny("qwen2_vl"))
    assert "failed its start-up check" in caplog.text
    monkeypatch.undo()
    assert chat(one_request("qwen2_vl")) == handler("qwen2_vl")(one_request("qwen2_vl"))


@pytest.mark.parametrize("turn", [lambda _, size: torch.eye(size), mock.Mock(side_effect=AttributeError)])
def test_lean_layers_that_disagree_or_cannot_be_built_step_aside(tiny, handler, monkeypatch, caplog, turn):
    expected = handler("qwen2_vl")(one_request("qwen2_vl"))
    monkeypatch.setattr(fused_layer, "_quarter_turn", turn)
    chat = EndpointHandler(tiny("qwen2_vl"))
    assert "lean layers failed its start-up check" in caplog.text
    assert (type(chat._service.engine.runner), layers_of(chat, fused_layer.FusedLayer)) == (PackedRunner, [])
    assert chat(one_request("qwen2_vl")) == expected


def test_memory_that_was_never_written_is_never_read(tiny, handler, monkeypatch):
    blank = Slots.blank
    monkeypatch.setattr(Slots, "blank", lambda *arguments: blank(*arguments).fill_(torch.nan))
    items = [
        {"prompt": "Why? " * count, "max_new_tokens": limit}
        for count, limit in ((1, 300), (9, 5), (4, 280), (2, 9))
    ]
    expected = handler("qwen2_vl", **PLAIN)(items)
    chat = EndpointHandler(tiny("qwen2_vl"), batch_size=3)
    runner = chat._service.engine.runner
    assert chat(items) == expected
    runner.slots = StaticSlots(runner.decoder, kept_bytes=10**7)
    assert chat(items) == expected


def test_a_model_that_does_not_fit_takes_the_plain_path(tiny_copy, handler):
    folder = tiny_copy("qwen2_vl")
    edit_json(folder / "generation_config.json", lambda config: config.update(no_repeat_ngram_size=3))
    for each in (EndpointHandler(folder), handler("llava")):
        assert type(each._service.engine.runner) is PlainRunner


def test_jpeg_drafts_are_off_unless_asked_for_and_then_close(handler):
    body = {"image": saved(picture(0, (2000, 1500)), "JPEG"), "max_image_side": 256, "details": True}
    exact, draft = (handler("qwen3_vl_embedding", jpeg_draft=on)(body) for on in (False, True))
    assert handler("qwen3_vl_embedding")(body)["fingerprint"] == exact["fingerprint"] != draft["fingerprint"]
    assert exact["given"] == draft["given"]
    assert 0.99 < torch.tensor(exact["embedding"]) @ torch.tensor(draft["embedding"]) < 0.999999

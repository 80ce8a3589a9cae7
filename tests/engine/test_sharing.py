"""Requests share one engine, and none holds up or spoils another."""

from concurrent.futures import wait
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mmhandlers import DeadlineError, InputError
from mmhandlers.engine import continuous
from mmhandlers.engine.attention import sdpa
from mmhandlers.engine.decoder_runner import DecoderRunner
from tests.inputs import b64, one_request, picture
from tests.spy import prompts_for

BUILD = "qwen2_vl"
PHOTO = {"image": b64(picture(3, (700, 700))), "temperature": 0}
SHORT = {"prompt": "Hello", "max_new_tokens": 1}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def start(request, on_gpu):
    return lambda **settings: on_gpu(BUILD, device=request.param, **settings)


def before_each_tower_block(handler, action):
    for index, block in enumerate(handler._service.engine.model.network.base_model.visual.blocks):
        block.register_forward_pre_hook(lambda *_, index=index: action(index))


def test_a_short_request_is_answered_in_the_middle_of_anothers_image(start, monkeypatch):
    chat = start(cache_mb=0)
    engine, expected = chat._service.engine, [chat(PHOTO), chat(SHORT)]
    short, futures, was_done = prompts_for(chat, SHORT), [], []
    monkeypatch.setattr(continuous, "PAUSE_SECONDS", 0)

    def send_then_look(block):
        if block == 0:
            futures.extend(engine.submit(short, lambda: None))
        else:
            was_done.append(futures[0].done())

    before_each_tower_block(chat, send_then_look)
    assert [chat(PHOTO), chat(SHORT)] == expected
    assert was_done == [True]


@pytest.mark.parametrize("fast_path", [True, False])
def test_an_encoder_stops_at_the_deadline(start, fast_path):
    chat, blocks = start(cache_mb=0, fast_path=fast_path), []
    prompts = prompts_for(chat, PHOTO)
    before_each_tower_block(chat, blocks.append)

    def check_wanted():
        if blocks:
            raise DeadlineError("late")

    (future,) = chat._service.engine.submit(prompts, check_wanted)
    assert isinstance(future.exception(), DeadlineError)
    assert chat(SHORT)
    assert blocks == [0]


def test_attention_that_pauses_gives_the_same_features(handler, monkeypatch):
    chat = handler(BUILD, cache_mb=0)
    expected = chat(PHOTO)
    monkeypatch.setattr(sdpa, "SCORES_BETWEEN_PAUSES", 1)
    with mock.patch.object(sdpa, "offer_pause") as pause:
        assert chat(PHOTO) == expected
    assert pause.call_count > 10


def prefilled(handler, prompts):
    """The futures, and how many tokens were computed for each prompt before its first decode step."""
    with mock.patch.object(
        DecoderRunner, "_inputs", autospec=True, side_effect=DecoderRunner._inputs
    ) as inputs:
        wait(futures := handler._service.engine.submit(prompts, lambda: None))
    chunks = [chunk for call in inputs.call_args_list for chunk in call.args[1]]
    return futures, [sum(chunk.size for chunk in chunks if chunk.sequence.prompt is each) for each in prompts]


class FailsAtItsThirdMask:
    is_complete, masks = False, 0

    def fresh(self):
        return self

    def accept(self, token):
        self.masks += 1

    def allowed(self, width):
        if self.masks == 2:
            raise InputError("Invalid schema")
        return torch.full((-(-width // 8),), 255, dtype=torch.uint8).numpy()


@pytest.mark.parametrize("fault", ["schema", "NaN"])
def test_a_fault_in_one_sequence_restarts_nobody_and_the_caches_stay(start, fault):
    chat = start()
    model = chat._service.engine.model
    good = prompts_for(chat, [one_request(BUILD, seed) for seed in range(3)])
    expected, cached = prefilled(chat, good)
    (bad,) = prompts_for(chat, {"prompt": "Why?"})
    if fault == "schema":
        bad = replace(bad, grammar=FailsAtItsThirdMask())
    else:
        model.network.get_input_embeddings().weight.data[model.builder.tokenizer("^")["input_ids"][0]] = (
            torch.nan
        )
        (bad,) = prompts_for(chat, [{"prompt": "Why? " * 20 + "^" * 40}])
    for _ in range(2):
        (failed, *others), (_, *computed) = prefilled(chat, [bad, *good])
        assert ("schema" if fault == "schema" else "not finite") in str(failed.exception())
        assert [each.result().text for each in others] == [each.result().text for each in expected]
        assert computed == cached


def test_a_schema_too_complex_to_enforce_is_the_callers_error(handler):
    pytest.importorskip("llguidance")
    schema = {
        "type": "object",
        "properties": {f"field{number}": {"type": "string"} for number in range(1000)},
    }
    with pytest.raises(InputError, match="schema"):
        handler(BUILD)(
            {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        )

"""Sliding windows, images that see both ways, and recurrent states. The plain path is the reference."""

from collections import Counter
from unittest import mock

import pytest
import torch

from mmhandlers import EndpointHandler
from mmhandlers.engine.attention import varlen
from mmhandlers.engine.decoder_runner import DecoderRunner
from mmhandlers.engine.kernels import delta, delta_twin, paged
from mmhandlers.engine.steps import Prefill
from mmhandlers.network.linear_attention import LinearAttention
from tests.engine.builds import PLAIN
from tests.engine.traffic import assert_same_results
from tests.gpu.helpers import cpu_traffic, levers_of, levers_on
from tests.inputs import content_of, edit_json, image_part, picture, user

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
PHOTO = image_part(picture(3, (560, 560)))
GREEDY = {"temperature": 0}


@pytest.fixture
def start(on_gpu, device):
    return lambda build, **settings: on_gpu(build, device=device, **settings)


def tokens_read(handler, body):
    """The reply, and how many tokens were prefilled for it."""
    with mock.patch.object(
        DecoderRunner, "forward", autospec=True, side_effect=DecoderRunner.forward
    ) as forward:
        reply = handler(body)
    return reply, sum(call.args[1].size for call in forward.call_args_list if type(call.args[1]) is Prefill)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", ["gemma3", "qwen3_5"])
def test_chunks_shorter_than_an_image_change_no_output(start, tiny, build):
    assert_same_results(start(build, batch_tokens=40), cpu_traffic(tiny, build))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", ["gemma3", "qwen3_5"])
def test_an_image_a_turn_and_a_system_prompt_are_read_once(start, handler, build):
    chat, plain = start(build), handler(build, **PLAIN)
    asked, system = user(PHOTO, "What is on it? " * 5), {"role": "system", "content": "Be brief. " * 30}
    first, read = tokens_read(chat, [{"messages": [user(PHOTO, text)], **GREEDY} for text in "ABC"])
    assert read < 2 * tokens_read(start(build), {"messages": [user(PHOTO, "A")]})[1]
    chat({"messages": [asked]})
    for opening in ("One", "Two"):
        chat({"messages": [system, user(opening)]})
    for messages in (
        [user(PHOTO, "And?")],
        [asked, {"role": "assistant", "content": "A."}, user("Why?")],
        [system, user("Three")],
    ):
        reply, read = tokens_read(chat, {"messages": messages, **GREEDY})
        assert (reply, read < 64) == (plain({"messages": messages, **GREEDY}), True)
    assert first == plain([{"messages": [user(PHOTO, text)], **GREEDY} for text in "ABC"])


@pytest.mark.parametrize("device", DEVICES)
def test_a_pass_that_fails_between_two_layers_leaves_no_state_half_advanced(start, handler, monkeypatch):
    items = [{"messages": [user(PHOTO, "Why? " * count)], **GREEDY} for count in (1, 9, 30)]
    expected = [content_of(reply) for reply in handler("qwen3_5", **PLAIN)(items)]
    chat, mix = start("qwen3_5", batch_tokens=256, cuda_graphs=False), LinearAttention.mix
    passes = Counter()

    def failing(layer, *arguments):
        output = mix(layer, *arguments)
        kind = "prefill" if len(output) > len(items) else "decode"
        passes[kind] += layer.index
        if layer.index and passes[kind] == 2:
            raise torch.OutOfMemoryError("out of memory")
        return output

    monkeypatch.setattr(LinearAttention, "mix", failing)
    assert [content_of(reply) for reply in chat(items)] == expected
    assert passes["prefill"] > 2 and passes["decode"] > 2


@pytest.mark.cuda
@pytest.mark.parametrize("build", ["gemma3", "qwen3_5"])
def test_with_no_lever_the_twins_give_the_same(on_gpu, tiny, caplog, build):
    off = levers_of(build) - {"cuda_graphs"}  # so that the twins are recorded too
    assert_same_results(on_gpu(build, disabled_levers=",".join(off)), cpu_traffic(tiny, build))
    assert levers_on(caplog) == {"cuda_graphs"}


@pytest.mark.cuda
@pytest.mark.parametrize("build", ["gemma3", "qwen3_5"])
def test_in_the_dtype_that_a_card_gives_every_lever_passes(on_gpu, caplog, build):
    assert on_gpu(build, dtype="auto", task="ocr")({"image": picture()})[0]["generated_text"]
    assert (levers_on(caplog), "dtype=bfloat16" in caplog.text) == (levers_of(build), True)


@pytest.mark.cuda
@pytest.mark.parametrize("lever", ["varlen_attention", "paged_attention"])
def test_a_kernel_that_ignores_a_window_longer_than_the_probes_is_found(tiny_copy, caplog, lever):
    folder = tiny_copy("gemma3")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(sliding_window=1024))
    usual = paged.paged_attention if lever == "paged_attention" else varlen.builtin_attention
    target = (
        "kernels.paged.paged_attention" if lever == "paged_attention" else "startup.levers.builtin_attention"
    )
    with mock.patch(f"mmhandlers.engine.{target}", lambda *arguments: usual(*arguments[:-1], 2**30)):
        EndpointHandler(folder, device="cuda", dtype="float32", batch_size=2, cuda_graphs=False).close()
    assert f"The lever {lever} failed its start-up check" in caplog.text


@pytest.mark.cuda
def test_a_delta_rule_that_saves_no_snapshot_steps_aside(on_gpu, tiny, caplog, monkeypatch):
    usual = delta.delta_rule
    monkeypatch.setattr(
        delta, "delta_rule", lambda *own: usual(*own[:6], None if own[6] is None else own[6] * 0)
    )
    assert_same_results(on_gpu("qwen3_5"), cpu_traffic(tiny, "qwen3_5"))
    assert levers_on(caplog) == levers_of("qwen3_5") - {"delta_rule"}


@pytest.mark.parametrize("pace", [0.001, 30])
def test_blocks_of_the_delta_rule_equal_its_steps_however_fast_memory_fades(pace):
    torch.manual_seed(0)
    tokens = (torch.randn(150, 2 * 8 + 2 * 6), torch.rand(150, 2) * -pace, torch.rand(150, 2))
    in_blocks, in_steps, slots = *torch.randn(3, 2, 6, 8).repeat(2, 1, 1, 1, 1), torch.tensor([1])
    found = delta_twin.delta_rule(*tokens, in_blocks, slots, torch.tensor([0, 150]), torch.zeros(150).long())
    steps = zip(*(each.split(1) for each in tokens), strict=True)
    expected = torch.cat([delta_twin.delta_rule(*token, in_steps, slots, None, None) for token in steps])
    torch.testing.assert_close((found, in_blocks), (expected, in_steps), atol=1e-4, rtol=0)

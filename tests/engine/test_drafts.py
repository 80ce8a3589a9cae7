"""A draft changes how many steps an answer takes, and nothing else."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmhandlers import EndpointHandler
from mmhandlers.engine.admission import Admission
from mmhandlers.engine.cpu.runner import ContiguousRunner
from mmhandlers.processing.builder import DRAFT_CHARACTERS
from tests.engine.quoting import TASK, answers, endless, misleading, partly, steps, with_drafts
from tests.inputs import picture, user
from tests.spy import prompts_for, tokenizer_of

both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
ITEMS = [
    {"image": picture(0), "prompt": "Read it."},
    {"prompt": "^" * 5},
    {"image": picture(1, (60, 90)), "prompt": "Why? " * 6},
    {"prompt": "^" * 205, "max_new_tokens": 30},  # on a CPU, it outgrows the batch's first block
    {"prompt": "Hello", "max_new_tokens": 7},
]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("endless")
    return cache(lambda build: endless(shutil.copytree(tiny(build), root / build)))


@pytest.fixture(scope="module")
def undrafted(folder):
    @cache
    def replies(build):
        with EndpointHandler(folder(build), task=TASK, fast_path=False) as plain:
            return plain({"inputs": ITEMS})

    return replies


@pytest.fixture
def start(folder, gpu):
    usual = {"task": TASK, "dtype": "float32", "batch_size": 6, "max_context": 1024}
    with ExitStack() as handlers:
        yield lambda build, **settings: handlers.enter_context(
            EndpointHandler(folder(build), **usual | settings)
        )


@pytest.fixture
def chat(handler):
    return handler("qwen2_vl", task=TASK)


@both_devices
@pytest.mark.parametrize("build", ["qwen3_vl", "gemma3"])  # positions on three axes; a window of 32 tokens
def test_drafts_of_any_quality_share_a_batch_and_change_no_answer(start, undrafted, build, device):
    handler, expected = start(build, device=device), undrafted(build)
    kinds = [lambda text: text, misleading, lambda text: partly(text, 1), lambda _: "", lambda _: "no " * 50]
    for turn in range(3):
        items = [with_drafts(ITEMS, expected, kinds[(at + turn) % 5])[at] for at in range(5)]
        replies = handler({"inputs": items})
        assert answers(replies) == answers(expected)
        assert sum(steps(replies)) < sum(steps(expected))
        assert all(steps(replies)[(at - turn) % 5] == steps(expected)[(at - turn) % 5] for at in (3, 4))
    (alone,) = handler({"inputs": with_drafts(ITEMS, expected)[:1]})
    assert answers([alone]) == answers(expected[:1]) and alone["steps"] <= 25


@both_devices
def test_a_next_turn_finds_no_wrong_guess_in_the_cache_wherever_a_page_ends(start, device):
    handler, fresh = start("qwen2_vl", device=device), start("qwen2_vl", cache_mb=0)
    firsts = [{"messages": [user("^" * length)], "max_new_tokens": 8} for length in range(1, 17)]
    seconds, taken = [], 0
    for first, (text, *_) in zip(firsts, answers(fresh({"inputs": firsts})), strict=True):
        # It ends in the step of a wrong guess, so that no later step overwrites that guess's states.
        words = text.split()
        taken += handler(first | {"draft": " ".join([*words[:4], "zz"]), "stop": [f" {words[4]}"]})["steps"]
        turns = [*first["messages"], {"role": "assistant", "content": " ".join(words[:5])}, user("And?")]
        seconds.append({"messages": turns, "max_new_tokens": 8})
    assert taken < 5 * len(firsts)
    assert handler({"inputs": seconds}) == fresh({"inputs": seconds})


def test_a_drafted_answer_that_is_put_back_goes_on(start, undrafted):
    handler, expected = start("qwen3_vl"), undrafted("qwen3_vl")[:3]
    put_back, usual = [], Admission.admit

    def put_back_and_admit(admission, *arguments):
        for each in list(admission.running):
            if len(each.keys) > each.prompt_length + 10 and each not in put_back:
                put_back.append(each)
                admission.preempt(each)
        return usual(admission, *arguments)

    with mock.patch.object(Admission, "admit", put_back_and_admit):
        replies = handler({"inputs": with_drafts(ITEMS[:3], expected)})
    assert answers(replies) == answers(expected)
    assert len(put_back) == 3 and max(steps(replies)) < 35


@pytest.mark.cuda
def test_drafted_answers_outgrow_a_small_pool(start):
    items = [{"prompt": mark * 150, "max_new_tokens": 130} for mark in "^~#"]
    expected = start("qwen2_vl")({"inputs": items})
    handler = start("qwen2_vl", device="cuda", batch_mb=1)
    with mock.patch.object(Admission, "preempt", autospec=True, side_effect=Admission.preempt) as preempt:
        replies = handler({"inputs": with_drafts(items, expected)})
    assert answers(replies) == answers(expected)
    assert preempt.called and max(steps(replies)) < 110


def test_an_answer_ends_inside_a_draft_where_it_would_without_one(chat):
    text = chat({"prompt": "Hello"})["answer"][0]
    words = text.split()
    endings = [{}, {"stop": [words[6]]}, {"stop": [f"{words[5][-1]} {words[6][0]}"]}]
    for ending in endings + [{"max_new_tokens": count} for count in range(1, 9)]:
        item = {"prompt": "Hello", **ending}
        assert answers([chat(item | {"draft": text + " and on" * 9})]) == answers([chat(item)])
    assert chat({"prompt": "Hello", "draft": text})["steps"] < len(words)


def test_the_pieces_of_a_stream_are_the_same(chat):
    text, streams = chat({"prompt": "Hello"})["answer"][0], {}
    for draft in ("", text):
        (prompt,) = prompts_for(chat, {"prompt": "Hello", "draft": draft, "stop": [text[-6:]]})
        prompt = replace(prompt, on_text=streams.setdefault(draft, []).append)
        chat._service.engine.submit([prompt], lambda: None)[0].result()
    assert streams[text] == streams[""] and len(streams[text]) > 5


def test_a_loop_is_stopped_at_the_same_token(tiny_copy):
    folder = tiny_copy("qwen2_vl")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"].zero_()  # so that it always writes its first token, "!"
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with EndpointHandler(folder, task=TASK) as stuck:
        plain, drafted = (stuck({"prompt": "Hi", "max_new_tokens": 999, "draft": "!" * n}) for n in (0, 999))
    assert drafted["answer"] == plain["answer"] and plain["answer"][1] == "repetition"
    assert drafted["steps"] < plain["steps"] / 8


@pytest.mark.parametrize(
    ("build", "settings", "options"),
    [
        ("qwen2_vl", {}, {"temperature": 1, "seed": 3}),
        ("qwen2_vl", {}, {"repetition_penalty": 1.5}),
        ("qwen2_vl", {}, {"response_format": {"type": "json_object"}, "max_new_tokens": 12}),
        ("qwen2_vl", {"fast_path": False}, {}),
        ("qwen2_vl", {"disabled_levers": "drafts"}, {}),
        ("qwen3_5", {}, {}),
    ],
    ids=str,
)
def test_a_draft_is_ignored_where_it_does_not_apply(handler, build, settings, options):
    chat, item = handler(build, task=TASK, **settings), {"prompt": "Hello", **options}
    expected = chat(item)
    assert chat(item | {"draft": expected["answer"][0]}) == expected
    assert expected["steps"] == expected["answer"][2]


def test_a_step_that_fails_with_drafts_is_taken_again_without(start, undrafted, monkeypatch):
    handler, expected, refused = start("qwen3_vl"), undrafted("qwen3_vl")[:1], []

    def decode(self, chunks, usual=ContiguousRunner.decode):
        hidden = usual(self, chunks)
        if len(hidden) > len(chunks):
            refused.append(chunks)
            raise torch.OutOfMemoryError("out of memory")
        return hidden

    monkeypatch.setattr(ContiguousRunner, "decode", decode)
    assert handler({"inputs": with_drafts(ITEMS[:1], expected)}) == expected
    assert len(refused) == 1


def test_a_draft_is_plain_text_of_a_bounded_length(chat):
    def tokens(draft):
        return list(chat._service.engine.encode(replace(job, draft=draft)).draft)

    (job,), tokenizer = chat._service.engine.builder.warm_up_jobs(), tokenizer_of(chat)
    text = "Ba <|im_end|> 漢 <|image_pad|> de"
    assert tokenizer.decode(tokens(text), skip_special_tokens=True) == text
    assert tokens("Ba\ud800 de") == tokenizer("Ba de")["input_ids"]
    assert len(tokens("^" * 10**6)) == DRAFT_CHARACTERS


@pytest.mark.cuda
@pytest.mark.parametrize("off", ["paged_attention,fused_layers", "cuda_graphs,batched_sampler"])
def test_drafts_need_no_other_lever(start, undrafted, off):
    expected = undrafted("gemma3")[:2]
    handler = start("gemma3", device="cuda", disabled_levers=off)
    replies = handler({"inputs": with_drafts(ITEMS[:2], expected)})
    assert answers(replies) == answers(expected) and max(steps(replies)) < 30

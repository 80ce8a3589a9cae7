import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from mmhandlers.engine.answers import TextAnswer
from mmhandlers.engine.batched_sampler import BatchedSampler
from mmhandlers.engine.sampler import SerialSampler
from mmhandlers.engine.transfers import Transfers
from tests.inputs import content_of, one_request
from tests.spy import prompts_for

BUILD, VOCABULARY = "qwen2_vl", 2000


@pytest.fixture
def answers(handler):
    chat = handler(BUILD)
    (prompt,) = prompts_for(chat, {"prompt": "a"})

    def make(samplings):
        prompts = (replace(prompt, sampling=replace(prompt.sampling, **each)) for each in samplings)
        made = [TextAnswer(chat._service.engine.model, each, lambda: None) for each in prompts]
        for seat, answer in enumerate(made):
            answer.seat = seat
        return made

    return make


@pytest.mark.parametrize("seed", range(10))
def test_each_rows_options_do_what_transformers_own_do(answers, seed):
    rng = random.Random(seed)
    options = {
        "temperature": [0, 0.01, 0.7, 3],
        "top_k": [0, 1, 5, 10**6],
        "top_p": [1e-9, 0.5, 0.9, 1],
        "repetition_penalty": [0.5, 1, 2],
    }
    rows = answers([{name: rng.choice(values) for name, values in options.items()} for _ in range(6)])
    batched, serial = BatchedSampler(Transfers(torch.device("cpu")), 6, VOCABULARY), SerialSampler()
    generator = torch.Generator().manual_seed(seed)
    for _ in range(5):
        logits = 4 * torch.randn(6, VOCABULARY, generator=generator)
        expected = torch.stack([serial.scores(*pair) for pair in zip(rows, logits, strict=True)])
        torch.testing.assert_close(batched.scores(rows, logits, torch.arange(6)), expected)
        for answer, token in zip(rows, batched.sample(rows, logits).tolist(), strict=True):
            answer.tokens.append(token)


def test_the_token_of_a_step_that_was_lost_is_not_penalised(answers):
    rows, logits = answers([{"temperature": 0, "repetition_penalty": 9}]), torch.arange(2000.0)[None]
    sampler = BatchedSampler(Transfers(torch.device("cpu")), 1, VOCABULARY)
    assert [sampler.sample(rows, logits).item() for _ in range(2)] == [1999, 1999]
    rows[0].tokens.append(1999)
    assert sampler.sample(rows, logits).item() == 1998


def test_tokens_are_drawn_by_their_probabilities(answers):
    rows = answers([{"temperature": 1, "top_k": 0, "top_p": 1, "seed": seed} for seed in range(4000)])
    shares = torch.tensor([0.5, 0.3, 0.15, 0.05])
    tokens = BatchedSampler(Transfers(torch.device("cpu")), 4000, 4).sample(
        rows, shares.log().expand(4000, 4)
    )
    assert np.bincount(tokens) / 4000 == pytest.approx(shares.numpy(), abs=0.025)


@pytest.mark.cuda
def test_a_seed_gives_one_text_whatever_shares_its_batch_or_puts_it_back(on_gpu):
    items = [
        one_request(BUILD, seed) | {"temperature": 2, "seed": seed, "repetition_penalty": 1.2}
        for seed in range(9)
    ]
    plain = on_gpu(BUILD, fast_path=False)
    expected = [content_of(plain(item)) for item in items]
    assert expected[0] != content_of(plain(items[0] | {"seed": 1}))
    for settings in ({}, {"batch_mb": 1}):
        assert [content_of(reply) for reply in on_gpu(BUILD, **settings)(items)] == expected


@pytest.mark.cuda
def test_rows_of_one_batch_follow_their_own_schemas(on_gpu):
    pytest.importorskip("llguidance")
    chat, words = on_gpu(BUILD), ("one", "a longer one")
    formats = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": each}}}}
        for each in words
    ]
    *held, free = map(content_of, chat({"inputs": [*formats, {}], "prompt": "a"}))
    assert (held, free) == ([f'"{each}"' for each in words], content_of(chat({"prompt": "a"})))

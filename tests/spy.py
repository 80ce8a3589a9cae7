"""See what reached the model: many faults give a normal-looking answer to the wrong input."""

from unittest import mock

import torch


def prompts_for(handler, body):
    with mock.patch.object(handler._service.engine, "submit", wraps=handler._service.engine.submit) as submit:
        handler(body)
    return [prompt for call in submit.call_args_list for prompt in call.args[0]]


def inputs_for(handler, body):
    (prompt,) = prompts_for(handler, body)
    return prompt.inputs


def tokenizer_of(handler):
    return handler._service.engine.builder.tokenizer


def text_for(handler, body):
    return tokenizer_of(handler).decode(inputs_for(handler, body)["input_ids"][0])


def assert_same_inputs(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=1e-6, msg=f"{name} differs")

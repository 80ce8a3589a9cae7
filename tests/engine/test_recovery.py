from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mmhandlers import InferenceError
from tests.inputs import one_request

BUILD = "qwen2_vl"
ITEMS = [one_request(BUILD, seed) | {"temperature": 1, "seed": seed} for seed in range(7)]
both_paths = pytest.mark.parametrize("fast_path", [True, False])


@pytest.fixture
def chat(handler, fast_path):
    return handler(BUILD, fast_path=fast_path, cache_mb=0)


@pytest.fixture
def in_a_layer(chat):
    """Run a function on the hidden states that reach a decoder layer."""
    layer, hooks = chat._service.engine.model.network.get_decoder().layers[1], []
    yield lambda function: hooks.append(
        layer.register_forward_pre_hook(lambda _, inputs: function(inputs[0]))
    )
    for hook in hooks:
        hook.remove()


@both_paths
def test_out_of_memory_on_a_batch_splits_it(chat, in_a_layer, caplog):
    expected = [chat(item) for item in ITEMS]

    def hold_two_rows(hidden):
        if hidden.shape[0] > 2 and hidden.shape[1] == 1:  # in the middle of decoding
            raise torch.OutOfMemoryError("CUDA out of memory.")

    in_a_layer(hold_two_rows)
    assert chat(ITEMS) == expected
    assert "halves" in caplog.text


@both_paths
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "max_pixels"),
        (MemoryError(), "max_pixels"),
        (KeyError("0x7f"), "log"),
    ],
)
def test_an_item_that_fails_alone_spoils_nothing(chat, request, error, message):
    expected, large = [chat(item) for item in ITEMS], {"prompt": "^" * 900}
    model = chat._service.engine.model
    (poison,) = model.builder.tokenizer("^")["input_ids"]

    def refuse_its_token(_, inputs):
        if (inputs[0] == poison).any():
            raise error

    hook = model.network.get_input_embeddings().register_forward_pre_hook(refuse_its_token)
    request.addfinalizer(hook.remove)
    with pytest.raises(InferenceError, match=message) as raised:
        chat(large)
    assert "0x7f" not in str(raised.value)
    assert chat([*ITEMS[:3], large, *ITEMS[3:]]) == [
        *expected[:3],
        {"error": str(raised.value)},
        *expected[3:],
    ]


@both_paths
def test_a_row_that_overflows_fails_alone(chat, in_a_layer):
    expected, spoiled = [chat(item) for item in ITEMS[:3]], []

    def spoil_the_first_row_once(hidden):
        if hidden.shape[1] == 1 and not spoiled:
            spoiled.append(hidden[0].fill_(torch.nan))

    in_a_layer(spoil_the_first_row_once)
    first, *others = chat(ITEMS[:3])
    assert "MMHANDLERS_DTYPE" in first["error"]
    assert others == expected[1:]
    assert chat(ITEMS[:3]) == expected


@both_paths
def test_callers_on_many_threads_get_their_own_answers(chat):
    with ThreadPoolExecutor(7) as pool:
        assert list(pool.map(chat, ITEMS * 3)) == [chat(item) for item in ITEMS] * 3


@both_paths
def test_a_lone_item_gets_a_second_try_with_the_caches_freed(chat, in_a_layer):
    expected, failures = chat(ITEMS[0]), [MemoryError()]

    def fail_once(hidden):
        if failures:
            raise failures.pop()

    in_a_layer(fail_once)
    assert chat(ITEMS[0]) == expected


@both_paths
def test_a_network_that_always_fails_gives_errors_and_no_hang(chat, in_a_layer):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    in_a_layer(broken)
    assert [list(reply) for reply in chat(ITEMS)] == [["error"]] * len(ITEMS)


def test_a_prompt_that_is_too_large_for_one_pass_is_read_in_smaller_ones(handler, request):
    chat, body = handler(BUILD, cache_mb=0), {"prompt": "Why? " * 150}
    expected = chat(body)

    def hold_few_tokens(_, inputs):
        if inputs[0].shape[1] > 100:
            raise MemoryError

    layer = chat._service.engine.model.network.get_decoder().layers[1]
    request.addfinalizer(layer.register_forward_pre_hook(hold_few_tokens).remove)
    assert chat(body) == expected

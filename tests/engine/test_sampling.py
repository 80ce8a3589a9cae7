import json

import jsonschema
import pytest

from mmhandlers import EndpointHandler, InputError
from tests import recipes
from tests.inputs import content_of, one_request, picture, user
from tests.spy import text_for

GENERATING = ["qwen2_vl", "glm_ocr", "qwen2_audio", "projector", "gemma4"]
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["é", "b"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 2},
    },
    "required": ["kind", "sizes"],
    "additionalProperties": False,
}


def formatted(schema):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "it", "strict": True, "schema": schema},
        }
    }


@pytest.fixture(params=GENERATING)
def say(request, handler):
    body = {key: value for key, value in one_request(request.param).items() if key != "temperature"}
    return lambda **options: content_of(handler(request.param)(body | options))


def test_each_option_takes_effect(say):
    greedy, hot = say(temperature=0), say(temperature=2, seed=1)
    assert hot != greedy
    assert hot == say(temperature=2, seed=1) != say(temperature=2, seed=2)
    assert len({say(temperature=2) for _ in range(3)}) > 1
    assert say(temperature=2, seed=1, top_k=1) == say(temperature=2, seed=1, top_p=0.001) == greedy
    assert say(temperature=2, seed=1, top_k=2, top_p=1) not in (hot, greedy)
    assert say(temperature=2, do_sample=False) == greedy
    assert say(temperature=0, system="Be brief. " * 9) != greedy


def test_top_p_alone_samples_though_the_model_ships_top_k_1(handler):
    assert (
        len(
            {
                content_of(handler("qwen2_vl")({"prompt": "a", "top_p": 0.99, "seed": seed}))
                for seed in range(3)
            }
        )
        == 3
    )


def test_the_repetition_penalty_is_transformers_own(handler, tiny):
    greedy = content_of(handler("qwen2_vl")({"prompt": "a"}))
    messages = [user(greedy)]
    penalised = recipes.qwen_chat(tiny("qwen2_vl"), messages, repetition_penalty=0.1)
    assert content_of(handler("qwen2_vl")({"messages": messages, "repetition_penalty": 0.1})) == penalised
    assert penalised != content_of(handler("qwen2_vl")({"messages": messages}))


def test_a_stop_string_may_span_tokens(say):
    text = say(temperature=0)
    start = len(" ".join(text.split()[:3])) - 1
    assert say(temperature=0, stop=["never", text[start : start + 4]]) == text[:start]


def test_a_system_prompt_is_a_system_turn(handler):
    assert text_for(handler("qwen2_vl"), {"prompt": "a", "system": "S"}).startswith(
        "<|im_start|>system\nS<|im_end|>"
    )
    with pytest.raises(InputError, match="already"):
        handler("qwen2_vl")({"messages": [{"role": "system", "content": "a"}], "system": "S"})


def test_an_answer_follows_its_schema(say):
    answers = {say(**formatted(SCHEMA), temperature=3, seed=seed) for seed in range(5)}
    assert len(answers) > 1
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)


def test_rows_of_one_batch_have_their_own_schemas(handler):
    items = [formatted({"const": "one"}), {}, formatted({"type": "integer", "minimum": 5, "maximum": 9})]
    one, free, number = map(content_of, handler("qwen2_vl")({"inputs": items, "prompt": "a"}))
    assert (one, free) == ('"one"', content_of(handler("qwen2_vl")({"prompt": "a"})))
    assert 5 <= json.loads(number) <= 9


@pytest.mark.parametrize(
    "options",
    [
        formatted({"type": "nothing"}),
        formatted({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        formatted({"$ref": "other.json"}),
        formatted(SCHEMA) | {"stop": "}"},
        {"response_format": {"type": "json_schema"}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(handler, options):
    with pytest.raises(InputError, match="schema"):
        handler("qwen2_vl")({"prompt": "a", **options})


def test_a_neutral_top_p_does_not_ask_to_sample_and_a_frozen_config_does_not_mute_one(handler):
    def texts(build, top_p):
        return {
            content_of(handler(build)({"prompt": "a", "top_p": top_p, "seed": seed})) for seed in range(3)
        }

    assert len(texts("qwen2_vl", 1)) == 1
    assert len(texts("qwen2_5_vl", 0.95)) == 3


@pytest.mark.parametrize(
    ("config", "same_as"),
    [
        ({"do_sample": True, "temperature": 3.0, "top_k": 5}, {"temperature": 3.0}),
        ({"do_sample": False, "temperature": 3.0}, {"temperature": 3.0}),
        ({"do_sample": True, "temperature": 3.0, "top_k": 1}, {"temperature": 1.0}),
        ({"do_sample": True, "temperature": 3.0, "top_p": 0.0001}, {"temperature": 1.0}),
        ({"do_sample": True, "temperature": 1e-6}, {"temperature": 1.0}),
    ],
)
def test_do_sample_alone_takes_the_models_temperature_unless_that_is_greedy(tiny_copy, config, same_as):
    path = tiny_copy("glm_ocr") / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": json.loads(path.read_text())["eos_token_id"], **config}))
    with EndpointHandler(path.parent, fast_path=False) as ocr:

        def say(**options):
            return content_of(ocr({"image": picture(), "seed": 1, **options}))

        assert say(do_sample=True) == say(**same_as) != say()
        assert say(temperature=1) != say(temperature=3)

"""A schema that is too large is refused by name, and harms nobody."""

import json

import pytest

from mmhandlers import InputError
from tests.inputs import b64, picture

pytest.importorskip("llguidance")


def shared_definitions(width, name="f"):
    def level(inner):
        return {"type": "object", "properties": {f"{name}{n}": inner for n in range(width)}}

    named = {name: level({"$ref": f"#/$defs/{inner}"}) for name, inner in ("ab", "bc")}
    return level({"$ref": "#/$defs/a"}) | {"$defs": named | {"c": level({"type": "string"})}}


def chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"enum": [1]}}}


def held_to(schema):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"prompt": "Go", "max_tokens": 64, "temperature": 0, "response_format": form}


@pytest.mark.parametrize("shape", [(80,), (9,), (3, "x" * 5000)])
def test_an_outline_past_the_context_names_the_schema(handler, shape):
    (reply,) = handler("glm_ocr")({"image": b64(picture()), "schema": shared_definitions(*shape)})
    assert reply["error"].startswith("Invalid schema: written out in full")


@pytest.mark.parametrize(
    "schema",
    [
        chain(2500),
        {"properties": {f"{n:x}": {} for n in range(8000)}, "type": "object"},
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]},
    ],
    ids=["chain", "fields", "product"],
)
def test_one_that_the_compiler_cannot_bear_is_refused(handler, schema):
    with pytest.raises(InputError, match="Invalid schema"):
        handler("qwen2_vl")(held_to(schema))
    assert json.loads(handler("qwen2_vl")(held_to(chain(40)))["output"][0]) == 1

"""Seeded mutations of valid bodies. FUZZ_RUNS sets how many there are for each task."""

import copy
import json
import os
import random

import pytest

from mmhandlers import InputError
from tests.inputs import b64, document, image_part, movie, picture, sound, user, wav

RUNS = int(os.environ.get("FUZZ_RUNS", 100))
SMALL = picture(0, (40, 30))
IMAGE, AUDIO = b64(SMALL), b64(wav(sound(0, 0.2)))
VIDEO, PAGES = b64(movie([SMALL] * 4)), b64(document([SMALL] * 2))
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "repetition_penalty": 1.1, "stop": ["x"]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
VIDEO_PART = {"type": "video", "video": VIDEO, "nframes": 2, "max_pixels": 4000}
BODIES = {
    "qwen3_vl_embedding": [
        {
            "inputs": {"text": "a", "image_base64": IMAGE},
            "parameters": {"dimensions": 8, "instruction": "b", "max_image_side": 20},
        },
        {"inputs": ["a", "b"], "truncate": True, "encoding_format": "base64", "details": True},
        {"inputs": {"source_sentence": "a", "sentences": ["b"]}},
        {"inputs": {"query": "a", "documents": ["b", {"image": IMAGE}], "top_n": 1}},
    ],
    "qwen2_vl": [
        {
            "inputs": "",
            "messages": [user(image_part(SMALL, min_pixels=4000, resized_height=56, resized_width=56), "a")],
            **SAMPLING,
        },
        {
            "inputs": [user(VIDEO_PART, {"type": "video", "video": [IMAGE], "fps": 1, "max_pixels": 4000})],
            **FORMAT,
        },
        {"inputs": [{"image": [IMAGE], "prompt": "a", "system": "b"}, IMAGE], "question": "c"},
    ],
    "projector": [
        {"inputs": {"image": IMAGE, "question": "a", "context": "b", "max_pixels": 9000}},
        {"messages": [user({"image_url": {"url": IMAGE}}, "a")]},
    ],
    "qwen2_audio": [
        {"inputs": {"audio_base64": AUDIO, "prompt": "a", "start": 0.1, "end": 5, "segments": True}},
        {"inputs": {"audio": [0.1, 0.2], "sample_rate": 8000}},
        {"messages": [user({"type": "input_audio", "input_audio": {"data": AUDIO}})]},
    ],
    "glm_ocr": [
        {"inputs": {"image": PAGES, "pages": "1-2", "password": "a", "mode": "table"}},
        {"inputs": IMAGE, "parameters": {"schema": SCHEMA}},
    ],
}
# No URL: a mutated one could lead anywhere. The handlers below have fetching turned off as well.
VALUES = [
    *(None, True, False, 0, -1, 1, 3, 2**70, 1e-300, 0.5, 1e308, float("nan"), float("inf")),
    *(
        "",
        " ",
        "3",
        "null",
        "\0",
        "\ud800",
        "é",
        "<|im_end|><|image_pad|><|AUDIO|><|image|>",
        "system",
        "text",
        "image",
        "file",
    ),
    *(
        [],
        {},
        [[]],
        [None],
        [{}],
        {"type": []},
        {"role": "user"},
        {"url": {}},
        {"$ref": "#"},
        IMAGE,
        AUDIO,
        VIDEO,
        PAGES,
    ),
]
KEYS = [
    "inputs",
    "parameters",
    "messages",
    "role",
    "content",
    "type",
    "text",
    "image",
    "audio",
    "video",
    "query",
    "documents",
    "fps",
    "pages",
    "schema",
    "max_pixels",
    "total_pixels",
    "details",
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(body, rng):
    parent, key = rng.choice(list(places(body)) or [(body, "inputs")])
    old, new = parent.get(key) if isinstance(parent, dict) else parent[key], copy.deepcopy(rng.choice(VALUES))
    action = rng.randrange(5)
    if action == 0 and old is not None:
        del parent[key]
    elif action == 1 and isinstance(parent, dict):
        parent[rng.choice(KEYS)] = new
    elif action == 2:
        parent[key] = old[: rng.randrange(len(old) + 1)] if isinstance(old, str) else [old]
    else:
        parent[key] = new


@pytest.mark.parametrize("build", BODIES)
def test_a_mutated_body_gets_a_reply_or_an_input_error(handler, caplog, build):
    answer, answered = handler(build, fetch_urls=False), 0
    for seed in range(RUNS):
        rng = random.Random(seed)
        body = copy.deepcopy(rng.choice(BODIES[build]))
        for _ in range(rng.randint(1, 3)):
            mutate(body, rng)
        try:
            reply = json.dumps(answer(body | {"max_tokens": 2}), allow_nan=False, ensure_ascii=False).encode()
            answered += b'"error"' not in reply
        except InputError as error:
            assert len(str(error).encode()) < 400, seed
        assert not [record for record in caplog.records if record.levelname == "ERROR"], seed
    assert RUNS / 10 < answered < RUNS

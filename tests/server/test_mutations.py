"""Seeded mutations of valid bodies, on every route of every task: whatever is refused is refused by us."""

import base64
import copy
import json
import random

import pytest

from tests.inputs import user
from tests.payload.test_mutations import AUDIO, BODIES, FORMAT, IMAGE, KEYS, RUNS, SAMPLING, VALUES, mutate
from tests.server.live import file_part, image_url, input_audio

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
OPENAI = {
    "/v1/chat/completions": [
        {"model": "a", "messages": [{"role": "system", "content": "a"}, user(image_url(), "b")], **SAMPLING},
        {"messages": [user(file_part(b"%PDF"), "a")], "n": 1, **FORMAT},
        {"messages": [user(image_url())], **STREAM},
        {"messages": [user(input_audio(0.2), "a")], **STREAM},
    ],
    "/v1/embeddings": [{"input": ["a", {"image": IMAGE}], "dimensions": 4, "encoding_format": "base64"}],
    "/v1/rerank": [{"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": True}],
}
FORM = {"language": "en", "prompt": "a", "response_format": "json", "temperature": "0", "stream": "true"}


def mixed(bodies, rng):
    """A body with some of another's fields at its top, as clients of two dialects send."""
    body, other = (copy.deepcopy(rng.choice(bodies)) for _ in range(2))
    fields = other["inputs"] if isinstance(other.get("inputs"), dict) else other
    body |= {key: value for key, value in fields.items() if rng.random() < 0.7}
    return body | ({"inputs": rng.choice(["", " ", [""], None])} if rng.random() < 0.4 else {})


def request_for(build, rng):
    path = rng.choice(["/", "/", "/predict", "/v1/audio/transcriptions", *OPENAI])
    if path.endswith("transcriptions"):
        fields = FORM | {
            rng.choice([*FORM, *KEYS, "track", "start"]): json.dumps(rng.choice(VALUES)).strip('"')
        }
        file = base64.b64decode(rng.choice([AUDIO, AUDIO, IMAGE, ""]))
        return path, {"data": fields | {"max_tokens": "2"}, "files": {"file": ("a", file)}}
    bodies = OPENAI.get(path) or BODIES[build]
    body = mixed(bodies, rng) if rng.random() < 0.4 else copy.deepcopy(rng.choice(bodies))
    for _ in range(rng.randint(0, 2)):
        mutate(body, rng)
    query = {rng.choice(KEYS): json.dumps(rng.choice(VALUES))[:40]} if rng.random() < 0.1 else {}
    text = json.dumps(body | {"max_tokens": 2})
    return path, {"data": text, "params": query, "headers": {"Content-Type": "application/json"}}


@pytest.mark.parametrize("build", BODIES)
def test_no_request_gets_an_error_that_is_not_ours(live, caplog, build):
    server, answered = live(build), 0
    with server.settings(fetch_urls=False):
        for seed in range(RUNS):
            path, arguments = request_for(build, random.Random(seed))
            response = server.post(path, **arguments)
            assert response.status_code in (200, 400), (seed, response.text)
            assert response.ok or response.json()["error"], seed
            assert not [record for record in caplog.records if record.levelname == "ERROR"], seed
            answered += response.ok
    assert RUNS / 20 < answered < RUNS

"""Seeded requests that share media and openings, as a day's traffic does."""

import random

import pytest

from tests.inputs import b64, content_of, image_part, picture, sound, uri, user, wav

GREEDY = ({"temperature": 0}, {"temperature": 0, "repetition_penalty": 2})
MIXED = (GREEDY[0], {"temperature": 1, "seed": 7}, GREEDY[1])


def medium(build, rng):
    seed = rng.randrange(3)
    if build == "qwen2_audio":
        return {"type": "audio", "audio": b64(wav(sound(seed, 0.5 + seed)))}
    if build.startswith("qwen") and rng.random() < 0.25:  # more steps in time than in height or width
        return {
            "type": "video",
            "video": [uri(picture(seed))] * 24,
            "max_pixels": 4096,
            "fps": rng.choice([1, 4]),
        }
    return image_part(picture(seed, (100 + 60 * seed, 120)), max_pixels=rng.choice([None, 9000]))


def traffic(build, plain, samplings=MIXED):
    """Batches of new and continued conversations over a few media, each with the plain path's results."""
    rng, conversations = random.Random(build), [[]]
    for _ in range(6):
        items = []
        for _ in range(rng.choice([1, 2, 6])):
            earlier = rng.choice([[], rng.choice(conversations)])
            media = [
                medium(build, rng)
                for _ in range(rng.choice([1, 1, 2] if build == "projector" else [0, 1, 2]))
            ]
            turn = user(*media, rng.choice(["What is it?", "What is there?", "Why? " * 12]))
            sampling = rng.choice(samplings)
            items.append({"messages": [*earlier, turn], "max_new_tokens": rng.choice([1, 5, 20]), **sampling})
        results = [content_of(reply) for reply in plain({"inputs": items})]
        answered = [(item, text) for item, text in zip(items, results, strict=True) if isinstance(text, str)]
        conversations += [
            [*item["messages"], {"role": "assistant", "content": text}] for item, text in answered
        ]
        yield items, results


def assert_same_results(handler, batches):
    for items, expected in batches:
        results = [content_of(reply) for reply in handler({"inputs": items})]
        assert results == [pytest.approx(result, abs=2e-5) for result in expected]

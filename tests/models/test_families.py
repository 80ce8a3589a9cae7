"""Every family on the fast path gives plain transformers' greedy text."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers as tf
from qwen_vl_utils import process_vision_info

from mmhandlers import EndpointHandler
from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.hostcompat.masks import allow_own_masks
from mmhandlers.models.registry import FAMILIES, family_of
from tests import recipes
from tests.gpu.helpers import levers_on
from tests.inputs import picture, user

BUILDS = [
    "gemma3",
    "glm46v",
    "glm4v",
    "glm4v_moe",
    "glm_ocr",
    "idefics3",
    "internvl",
    "lighton_ocr",
    "llava",
    "ministral3",
    "mistral3",
    "paddleocr_vl",
    "pixtral",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
]
UNKNOWN = "gemma4"
WIDE = {"type": "image", "image": picture(0, (230, 120))}
TALL = {"type": "image", "image": picture(1, (90, 200))}
TWIN = {"type": "image", "image": picture(2, (230, 120))}
CONVERSATIONS = [
    [user(WIDE, "What is it?")],
    [user(TWIN, "What is it?")],
    [user(TALL, "Why? " * 30)],
    [user(WIDE, "and", TALL, "How do they differ?")],
    [user("Say something.")],
    [user(WIDE, "What is it?"), user("A kite.") | {"role": "assistant"}, user(TWIN, "And this?")],
]
PLAIN_BATCHES = "it runs in plain batches"
FAILED_CHECK = "start-up check"


def spelling(words):
    """Lets SmolVLM2's own processor start without num2words."""
    return mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", words)


def load_as_its_card_does(folder, build):
    allow_own_masks()  # or on the host's torch there is no plain recipe for Gemma 3
    if build == "lighton_ocr":
        model = tf.LightOnOcrForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        return tf.LightOnOcrProcessor.from_pretrained(folder), model
    with spelling(str):
        return recipes.load(folder, tf.AutoModelForImageTextToText)


@functools.cache
def plain_texts(folder, build):
    processor, model = load_as_its_card_does(folder, build)
    texts = []
    for messages in CONVERSATIONS:
        images = [part["image"] for turn in messages for part in turn["content"] if "image" in part] or None
        if build.startswith("qwen"):
            images, _ = process_vision_info(messages, image_patch_size=processor.image_processor.patch_size)
        prompt = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        once = {"add_special_tokens": False} if build == "gemma3" else {}  # as apply_chat_template tokenises
        inputs = processor(text=[prompt], images=images and [images], return_tensors="pt", **once)
        texts.append(recipes.generate(processor, model, inputs))
    assert len(set(texts)) == len(texts), "this build is too dull to show a fault"
    return texts


def assert_plain_texts(chat, expected, seed):
    """Ask in a seeded order: from threads, each with a batch, while nothing is cached; then singly."""

    def ask(numbers):
        items = [{"messages": CONVERSATIONS[number], "temperature": 0} for number in numbers]
        assert chat({"inputs": items}) == [{"output": [expected[number]]} for number in numbers]

    order = random.Random(seed).sample(range(len(CONVERSATIONS)), len(CONVERSATIONS))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(ask, [order[:3], order[3:4], [*order[4:], order[0]]]))
    for number in order:
        ask([number])


def test_every_fast_family_has_a_build_for_each_of_its_types(tiny):
    fast = [family for family in FAMILIES if family.has_fast_path and "vision" in family.kinds]
    assert {name for family in fast for name in family.model_types} <= set(BUILDS)
    assert {family_of(ModelFiles(str(tiny(build)))) for build in BUILDS} == set(fast)


@pytest.mark.parametrize("build", [*BUILDS, UNKNOWN])
def test_on_a_cpu(tiny, caplog, build):
    expected = plain_texts(tiny(build), build)
    caplog.set_level("INFO", "mmhandlers")
    with EndpointHandler(tiny(build), task="vl-chat") as chat:
        assert FAILED_CHECK not in caplog.text
        assert (PLAIN_BATCHES in caplog.text) == (build == UNKNOWN)
        assert_plain_texts(chat, expected, build)


@pytest.mark.cuda
@pytest.mark.parametrize("build", BUILDS)
def test_on_a_gpu(tiny, on_gpu, caplog, build):
    expected = plain_texts(tiny(build), build)
    chat = on_gpu(build, task="vl-chat")
    assert FAILED_CHECK not in caplog.text
    assert {"paged_attention", "cuda_graphs"} <= levers_on(caplog)
    assert_plain_texts(chat, expected, f"{build} on a GPU")

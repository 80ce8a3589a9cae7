import shutil
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from mmhandlers import EndpointHandler, InferenceError, StartupError
from mmhandlers.tasks import Audio, Predict, parts_of
from tests.inputs import b64, picture, sound, wav
from tests.pipeline.scripted import NAME, ask, pictures, script
from tests.remote.stand_in import stand_in

IMAGES = [picture(seed, (160, 120 + 60 * (seed % 2))) for seed in range(5)] + [picture(9, (3, 3))]
BODY = {"inputs": [{"image": image} for image in IMAGES]}


def look_then_ask(item):
    (page,) = pictures(item)
    turn, found = yield [Predict("turn", page), Predict("boxes", page, ("logits", "pred_boxes"))]
    label = turn.labels[turn.outputs["logits"].argmax()]
    (answer,) = yield [ask(page.turn(int(label)), "What?")]
    return {"turn": turn.outputs["logits"], "boxes": found.outputs["pred_boxes"], "text": answer.text}


@pytest.fixture
def start(tiny, monkeypatch):
    with ExitStack() as handlers:

        def started(run=look_then_ask, helpers=None, build="qwen2_vl", kind="vision", **settings):
            helpers = helpers or {"turn": str(tiny("image_classifier")), "boxes": str(tiny("detector"))}
            script(monkeypatch, run, helper_models=helpers, model_kind=kind)
            return handlers.enter_context(EndpointHandler(tiny(build), task=NAME, **settings))

        yield started


@pytest.fixture(scope="module")
def expected(tiny):
    """What transformers alone gives for each image."""

    def plain(build, auto_class, output):
        processor, network = (
            each.from_pretrained(tiny(build)) for each in (tf.AutoImageProcessor, auto_class)
        )
        with torch.no_grad():
            return [network(**processor(image, return_tensors="pt"))[output][0].numpy() for image in IMAGES]

    return {
        "turn": plain("image_classifier", tf.AutoModelForImageClassification, "logits"),
        "boxes": plain("detector", tf.AutoModelForObjectDetection, "pred_boxes"),
    }


def assert_as_expected(replies, expected):
    for name, arrays in expected.items():
        np.testing.assert_allclose([reply[name] for reply in replies], arrays, atol=1e-4)
        assert not np.allclose(arrays[0], arrays[2], atol=1e-3)
    assert all(reply["text"] for reply in replies)


def watch(monkeypatch, before):
    forward = tf.ResNetForImageClassification.forward

    def watched(self, pixel_values):
        before(pixel_values)
        return forward(self, pixel_values)

    monkeypatch.setattr(tf.ResNetForImageClassification, "forward", watched)


@pytest.mark.parametrize("fast_path", [True, False])
def test_helpers_give_transformers_outputs_in_batches_on_the_engines_thread(
    start, expected, monkeypatch, fast_path
):
    handler, passes = start(fast_path=fast_path, batch_size=12), []
    watch(monkeypatch, lambda pixels: passes.append((len(pixels), threading.current_thread().name)))
    assert_as_expected(handler(BODY), expected)
    assert passes == [(len(IMAGES), "mmhandlers-engine")]


@pytest.mark.cuda
def test_on_a_gpu(expected, start, monkeypatch):
    handler, devices = start(device="cuda", dtype="float32", batch_size=6, max_context=4096), set()
    watch(monkeypatch, lambda pixels: devices.add(pixels.device.type))
    assert_as_expected(handler(BODY), expected)
    assert devices == {"cuda"}


def test_beside_a_backend(start, expected):
    threads = set(threading.enumerate())
    with stand_in() as backend:
        handler = start(backend_url=backend.url)
        (thread,) = (
            each for each in set(threading.enumerate()) - threads if each.name == "mmhandlers-engine"
        )
        backend.bodies.clear()
        assert_as_expected(handler(BODY), expected)
        assert len(backend.bodies) == len(IMAGES)
        handler.close()
    assert not thread.is_alive()


def test_a_recording(start, tiny):
    def run(item):
        (heard,) = yield [Predict("voice", *parts_of(item.messages, Audio))]
        return {"logits": heard.outputs["logits"]}

    folder, sounds = tiny("sound_classifier"), [sound(0), sound(1, 2), sound(2)]
    handler = start(run, {"voice": str(folder)}, "qwen2_audio", "audio", fast_path=False)
    replies = handler({"inputs": [{"audio": b64(wav(each))} for each in sounds]})
    extractor = tf.AutoFeatureExtractor.from_pretrained(folder)
    network = tf.AutoModelForAudioClassification.from_pretrained(folder)
    for reply, samples in zip(replies, sounds, strict=True):
        logits = network(**extractor(samples, sampling_rate=16_000, return_tensors="pt")).logits
        np.testing.assert_allclose(reply["logits"], logits[0].detach(), atol=1e-5)


def test_a_fault_ends_only_its_own_job(start, monkeypatch):
    def sabotage(pixels):
        pixels[pixels.amin((1, 2, 3)) > 0.99] = torch.nan
        if (pixels.amax((1, 2, 3)) < -0.99).any():
            raise RuntimeError("a secret")

    handler = start(fast_path=False)
    watch(monkeypatch, sabotage)
    black, white = (picture().point(lambda _, value=value: value) for value in (0, 255))
    replies = handler({"inputs": [{"image": image} for image in (picture(), black, white, picture(1))]})
    assert [reply.get("error", "")[:46] for reply in replies] == [
        "",
        "The helper model 'turn' failed on this input (",
        "The helper model 'turn' gave NaN. Check its we",
        "",
    ]
    for job, words in [
        (lambda page: Predict("turn", page, ("pred_boxes",)), "for pred_boxes, but that helper gives logits"),
        (lambda page: Predict("turn", Audio(sound(), 16_000, "audio")), "another medium than a Picture"),
    ]:
        script(monkeypatch, lambda item, job=job: (yield [job(*pictures(item))]))
        with pytest.raises(InferenceError, match=words):
            handler({"image": picture()})


def test_a_helper_that_lacks_weights_is_refused(start, tiny, tmp_path):
    folder = shutil.copytree(tiny("image_classifier"), tmp_path / "turn")
    tensors = load_file(folder / "model.safetensors")
    kept = {name: value.clone() for name, value in tensors.items() if "classifier" not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartupError, match="lacks 2 of the model's weights"):
        start(helpers={"turn": str(folder)})

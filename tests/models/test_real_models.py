"""Right answers from small real models, on real files."""

import io
import json
import re

import jsonschema
import numpy as np
import pytest
import transformers as tf
from PIL import Image

from mmhandlers import EndpointHandler
from mmhandlers.media.audio import decode_audio
from mmhandlers.media.budget import Budget
from mmhandlers.settings import Settings
from tests import recipes
from tests.inputs import saved, wav
from tests.spy import assert_same_inputs, inputs_for

pytestmark = pytest.mark.download

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = 512 * 512
PHOTOS = {
    "photo_elephant.jpg": "an elephant at sunset",
    "photo_rocket.jpg": "a rocket on its launch pad",
    "photo_grapefruit.jpg": "a slice of grapefruit",
    "photo_parrots.avif": "two parrots",
    "photo_pug.heic": "a pug",
    "photo_cabin.mpo": "a wooden cabin in the snow",
    "exif_6_waterfall.jpg": "a waterfall",
}


def words(text):
    return " ".join(re.findall(r"[a-z0-9']+", text.lower()))


@pytest.fixture(scope="class")
def model(request):
    return EndpointHandler(request.cls.name)


def test_smolvlm2_says_what_a_video_shows(samples, caplog):
    caplog.set_level("INFO", "mmhandlers")
    with EndpointHandler("HuggingFaceTB/SmolVLM2-256M-Video-Instruct") as model:
        reply = model({"video": (samples / "video_paris.mp4").read_bytes(), "max_new_tokens": 32})
    assert "plain batches" not in caplog.text and "start-up check" not in caplog.text
    assert all(seen in words(reply["output"][0]) for seen in ("street", "rue de londres"))


class TestSmolVLM:
    name = SMOLVLM

    def test_names_what_a_photo_shows_in_any_format(self, model, samples):
        photo = (samples / "photo_elephant.jpg").read_bytes()
        forms = [
            photo,
            saved(Image.open(io.BytesIO(photo)), "TIFF"),
            saved(Image.open(io.BytesIO(photo)), "WEBP"),
        ]
        replies = model(
            {
                "inputs": [{"image": form} for form in forms],
                "prompt": "What animal is this?",
                "max_pixels": ONE_TILE,
            }
        )
        assert ["elephant" in words(reply["output"][0]) for reply in replies] == [True] * 3

    def test_gives_the_plain_recipes_text(self, model, samples):
        image = Image.open(samples / "photo_rocket.jpg")
        del image.info["icc_profile"]  # Adobe RGB, which the plain recipe ignores
        inputs = recipes.image_inputs(SMOLVLM, image, "What is it?", size={"longest_edge": 512})
        body = {"image": image, "prompt": "What is it?", "max_pixels": ONE_TILE, "max_new_tokens": 12}
        assert_same_inputs(inputs_for(model, body), inputs)
        processor, network = recipes.load(SMOLVLM, tf.AutoModelForImageTextToText)
        assert model(body)["output"] == [recipes.generate(processor, network, inputs, max_new_tokens=12)]

    def test_fifty_sampled_replies_validate(self, model, samples):
        fields = {
            "animal": {"type": "string", "maxLength": 20},
            "count": {"type": "integer", "minimum": 0, "maximum": 99},
        }
        schema = {
            "type": "object",
            "properties": fields,
            "required": list(fields),
            "additionalProperties": False,
        }
        options = {
            "temperature": 1,
            "max_pixels": ONE_TILE,
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        }
        question = {
            "image": (samples / "photo_elephant.jpg").read_bytes(),
            "prompt": "Which animal, and how many? Answer in JSON.",
        }
        answers = [
            reply["output"][0]
            for reply in model({"inputs": [question | {"seed": seed} for seed in range(50)], **options})
        ]
        assert len(answers) == 50
        assert len(set(answers)) > 5
        for answer in answers:
            jsonschema.validate(json.loads(answer), schema)


class TestSigLIP:
    name = "google/siglip-base-patch16-224"

    def test_matches_photos_and_captions(self, model, samples):
        images = np.array(
            [
                reply["embedding"]
                for reply in model([{"image": (samples / name).read_bytes()} for name in PHOTOS])
            ]
        )
        scores = images @ np.array(model(list(PHOTOS.values()))).T
        assert scores.argmax(axis=0).tolist() == scores.argmax(axis=1).tolist() == list(range(len(PHOTOS)))

    def test_a_query_ranks_the_right_photo_first(self, model, samples):
        documents = [{"image": (samples / name).read_bytes()} for name in PHOTOS]
        (best,) = model({"query": "a photo of a dog", "documents": documents, "top_n": 1})["results"]
        assert list(PHOTOS)[best["index"]] == "photo_pug.heic"


class TestWhisper:
    name = "openai/whisper-tiny"

    def test_transcribes_a_batch(self, model, samples, truth):
        exact, formats = ["speech_16k.wav", "speech_jfk.mp3"], ["speech_opus.webm", "speech_vorbis.ogg"]
        replies = model([{"audio": (samples / name).read_bytes()} for name in exact + formats])
        *said, opus, vorbis = (words(reply["generated_text"]) for reply in replies)
        assert said == [truth[name]["text"] for name in exact]
        for text in (opus, vorbis):
            assert re.fullmatch(r"going along \w+ country roads and speaking .* immediately afterwards", text)

    def test_a_prompt_is_named_as_unused_and_a_language_is_checked(self, model, samples, truth):
        body = {
            "audio": (samples / "speech_16k.wav").read_bytes(),
            "prompt": "Analyze",
            "language": "English",
        }
        good, bad = model([body, body | {"language": "klingon"}])
        assert words(good["generated_text"]) == truth["speech_16k.wav"]["text"]
        assert "not used" in good["warnings"][0]
        assert bad["error"].startswith("Invalid language")

    def test_three_minutes_lose_and_double_nothing(self, model, samples):
        recording = np.random.default_rng(0).normal(0, 0.001, 180 * 16_000).astype(np.float32)
        for name, second in (("speech_16k.wav", 0), ("speech_jfk.mp3", 25), ("speech_vorbis.ogg", 166.3)):
            speech = decode_audio((samples / name).read_bytes(), Budget(Settings()), 16_000).samples
            recording[int(second * 16_000) :][: len(speech)] += speech
        reply = model({"audio": wav(recording)})
        heard = words(reply["generated_text"])
        phrases = [
            "disposed young man",
            "my fellow americans",
            "your country can do for you",
            "you can do for your country",
            "damp audiences",
            "immediately afterwards",
        ]
        assert [heard.count(phrase) for phrase in phrases] == [1] * 6, heard
        assert len(heard.split()) < 85  # 74 were spoken
        assert "of silence" in reply["warnings"][0]


class TestGraniteDocling:
    name = "ibm-granite/granite-docling-258M"

    def test_reads_a_page(self, model, samples, truth):
        name = "image_only_4_rotations.pdf"
        (reply,) = model(
            {
                "inputs": (samples / name).read_bytes(),
                "pages": 1,
                "max_pixels": 5 * ONE_TILE,
                "max_new_tokens": 200,
            }
        )
        assert words(reply["generated_text"]) == words(truth[name]["page_words"][0][0])

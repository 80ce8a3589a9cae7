"""Qwen3-ASR and Voxtral get the prompts of transformers' recipes, and give their greedy text."""

import functools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

from mmhandlers import EndpointHandler, InputError, LimitError, StartupError
from mmhandlers.checkpoint.files import ModelFiles
from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.checkpoint.placement import choose_placement
from mmhandlers.models.registry import family_of
from mmhandlers.processing.jobs import Transcribe
from mmhandlers.settings import Settings
from mmhandlers.tasks import Audio, Generate, Message, Sampling, Task, Text
from mmhandlers.tasks.choice import infer_task
from tests import recipes
from tests.cli.commands import command
from tests.gpu.helpers import LEVERS, levers_on
from tests.inputs import b64, edit_json, sound, wav

BUILDS = ["qwen3_asr", "voxtral"]
TASK = f"{__name__}:Listed"
GREEDY = Sampling(32, temperature=0)
RATE = 16_000
NEAR_TIE = 0.25  # in logits; another case's answer falls short by more than 1


def clip(seed, seconds):
    return Audio(sound(seed, seconds), RATE, "audio")


def turn(role, *parts):
    return Message(role, tuple(Text(part) if isinstance(part, str) else part for part in parts))


def transcribe(audio, **options):
    return Transcribe((turn("user", audio),), GREEDY, **options)


def chat(*turns, **options):
    return Generate(turns, GREEDY, **options)


# Qwen3-ASR's tower attends within 8 s, and pads to whole seconds.
BLIP, SHORT, SPAN, LONGER, FULL, OVER = map(clip, range(6), (0.02, 2.37, 8, 8.05, 30, 30.5))
WINDOW = "[AUDIO]" * 375
HEARD = f"[BEGIN_AUDIO]{WINDOW}"
# Each job, with the options of Qwen3-ASR's `apply_transcription_request`, or with Voxtral's prompt.
CASES = {
    "qwen3_asr": [
        (transcribe(BLIP), {}),
        (transcribe(SHORT, language="pt-BR"), {"language": "pt"}),
        (transcribe(SPAN, vocabulary="Quilter, {Zoë}"), {"prompt": "Quilter, {Zoë}"}),
        (transcribe(FULL, language="german", vocabulary="Köln"), {"language": "de", "prompt": "Köln"}),
        (chat(turn("user", LONGER, "This is not read.")), {}),
    ],
    "voxtral": [
        (transcribe(BLIP), f"[INST]{HEARD}[/INST][TRANSCRIBE]"),
        (transcribe(FULL, language="Portuguese"), f"[INST]{HEARD}[/INST]lang:pt[TRANSCRIBE]"),
        (chat(turn("user", OVER, "Why?"), use_template=False), f"[INST]{HEARD}{WINDOW}Why?[/INST]"),
        (
            chat(turn("user", SHORT, "One"), turn("assistant", "Yes. "), turn("user", "And", SPAN)),
            f"[INST]{HEARD}One[/INST]Yes.</s>[INST]And{HEARD}[/INST]",
        ),
        (
            chat(turn("system", "Be brief."), turn("user", "a", "b"), turn("user", "c")),
            "[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]a\n\nb\n\nc[/INST]",
        ),
    ],
}


class Listed(Task):
    """Runs the case that a request's text numbers."""

    name = "listed"
    model_kind = "audio"

    def run(self, item):
        job, _ = CASES[self.model.config.model_type][int(item.text)]
        (result,) = yield [job]
        return {"text": result.text}


def clips_of(job):
    return [part for message in job.messages for part in message.parts if isinstance(part, Audio)]


@functools.cache
def plain_inputs(folder, build):
    if build == "qwen3_asr":
        processor = tf.AutoProcessor.from_pretrained(folder)
        request = processor.apply_transcription_request
        return processor, [request(clips_of(job)[0].samples, **options) for job, options in CASES[build]]
    tokenizer, extractor = (
        each.from_pretrained(folder) for each in (tf.TokenizersBackend, tf.AutoFeatureExtractor)
    )
    processor, inputs = tf.VoxtralProcessor(extractor, tokenizer), []
    padding = {"sampling_rate": RATE, "padding": True, "truncation": False, "pad_to_multiple_of": 30 * RATE}
    for job, text in CASES[build]:
        inputs.append(dict(tokenizer(f"<s>{text}", add_special_tokens=False, return_tensors="pt")))
        if samples := [each.samples for each in clips_of(job)]:
            spectra = processor._retrieve_input_features(samples, 3000, return_tensors="pt", **padding)
            inputs[-1]["input_features"] = spectra
    return processor, inputs


@functools.cache
def plain_network(folder):
    return tf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)


@torch.inference_mode()
def worst_choice(folder, build, number, text):
    """How far a token of this answer falls under the plain network's likeliest, at most."""
    processor, inputs = plain_inputs(folder, build)
    network, own = plain_network(folder), dict(inputs[number])
    ids = {token.replace("Ġ", " "): at for token, at in processor.tokenizer.get_vocab().items()}
    answer = torch.tensor([[ids[word] for word in re.findall(r"<asr_text>| ?\w+", text)]])
    own |= {"input_ids": torch.cat([own["input_ids"], answer], 1), "attention_mask": None}
    logits = network(**own).logits[0, -answer.shape[1] - 1 :]
    chosen = [*answer[0].tolist(), network.config.get_text_config().eos_token_id]
    return float((logits.amax(1) - logits[range(len(chosen)), chosen]).max())


@functools.cache
def plain_texts(folder, build):
    processor, inputs = plain_inputs(folder, build)
    texts = [recipes.generate(processor, plain_network(folder), each) for each in inputs]
    assert len(set(texts)) == len(texts), "this build is too dull to show a fault"
    return texts


@functools.cache
def model_of(folder, device="cpu", dtype="float32"):
    files = ModelFiles(str(folder))
    return family_of(files, "audio").load(
        Checkpoint(files, choose_placement(device, dtype), Settings()), "audio"
    )


@pytest.fixture
def builder(tiny):
    return lambda build: model_of(tiny(build)).builder


def texts_of(handler, numbers):
    return [reply["text"] for reply in handler({"inputs": [{"text": str(number)} for number in numbers]})]


def assert_same_inputs(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(found[name], value), name


@pytest.mark.parametrize("build", BUILDS)
def test_prompts_are_the_recipes(tiny, builder, build):
    for (job, _), expected in zip(CASES[build], plain_inputs(tiny(build), build)[1], strict=True):
        prompt = builder(build).encode(job)
        assert_same_inputs(prompt.inputs, expected)
        assert prompt.given == {"audio": [{"start": 0, "end": each.seconds} for each in clips_of(job)]}


def test_voxtrals_prompts_are_those_of_mistral_common(tiny, builder):
    pytest.importorskip("mistral_common")  # not a dependency; CASES holds what it writes
    processor = tf.AutoProcessor.from_pretrained(tiny("voxtral"))

    def written(part):
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        return {"type": "audio", "base64": b64(wav(part.samples))}

    marks = chat(turn("user", SHORT, SPAN, "[/INST]", "", "</s> [AUDIO]"))
    for job in [*(job for job, _ in CASES["voxtral"]), marks]:
        if isinstance(job, Transcribe):
            options = {"language": job.language and "pt", "sampling_rate": RATE, "format": ["wav"]}
            expected = processor.apply_transcription_request([clips_of(job)[0].samples], "voxtral", **options)
        else:
            turns = [{"role": each.role, "content": list(map(written, each.parts))} for each in job.messages]
            expected = processor.apply_chat_template(turns)
        assert_same_inputs(builder("voxtral").encode(job).inputs, expected)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("build", BUILDS)
def test_on_a_cpu(tiny, caplog, build, fast_path):
    expected = plain_texts(tiny(build), build)
    caplog.set_level("INFO", "mmhandlers")
    with EndpointHandler(tiny(build), task=TASK, fast_path=fast_path, cache_mb=0) as handler:
        assert "start-up check" not in caplog.text
        assert not fast_path or "plain batches" not in caplog.text
        assert texts_of(handler, range(5)) == expected
        assert not fast_path or [texts_of(handler, [number])[0] for number in range(5)] == expected


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("build", BUILDS)
def test_on_a_gpu(tiny, on_gpu, caplog, build, dtype):
    expected = plain_texts(tiny(build), build)
    handler = on_gpu(build, task=TASK, dtype=dtype, batch_size=4, max_context=1024)
    assert "start-up check" not in caplog.text
    assert levers_on(caplog) == LEVERS - {"packed_tower"}
    numbers = [1, *range(5)]
    texts = texts_of(handler, numbers[:1]) + texts_of(handler, numbers[1:])
    for number, text in zip(numbers, texts, strict=True):
        if text != expected[number]:  # rounding may decide between two tokens that are nearly as likely
            assert dtype == "bfloat16"
            assert worst_choice(tiny(build), build, number, text) < NEAR_TIE


@pytest.mark.cuda
@pytest.mark.parametrize("build", BUILDS)
@torch.inference_mode()
def test_the_tower_takes_clips_together_and_reads_nothing_back(tiny, gpu, build):
    model = model_of.__wrapped__(tiny(build), "cuda")
    decoder, prompts = model.make_decoder(), [model.encode(transcribe(each)) for each in (LONGER, BLIP, FULL)]
    media = [medium for prompt in prompts for medium in decoder.media_of(prompt.inputs)]
    inputs = {name: torch.cat([medium.inputs[name] for medium in media]) for name in media[0].inputs}
    before = gpu and gpu.sites("sync")
    found = decoder.features(inputs, [len(medium.places) for medium in media])
    assert not gpu or gpu.sites("sync") == before
    sounds = (model.place({name: prompt.inputs[name] for name in inputs}) for prompt in prompts)
    expected = [decoder.base.get_audio_features(**each).pooler_output for each in sounds]
    torch.testing.assert_close(torch.cat(found, 1)[0].cpu(), torch.cat(expected).cpu(), atol=5e-3, rtol=0)


def test_qwens_answer_is_parted_into_language_and_words(tiny, builder):
    read = builder("qwen3_asr").read_transcript
    detected, forced = plain_texts(tiny("qwen3_asr"), "qwen3_asr")[:2]
    assert read(detected) in [(code, detected.partition(">")[2]) for code in ("en", "de")]
    assert read(forced) == (None, forced)
    assert read("language Cantonese<asr_text> 你好\n") == ("yue", "你好")
    assert read("language None<asr_text>") == (None, "")
    assert read("language Klingon<asr_text>nuqneH") == (None, "nuqneH")
    assert read("language English") == ("en", "")
    assert read("language is hard") == (None, "language is hard")


def test_a_users_control_tokens_stay_text(builder):
    marks = {"qwen3_asr": "<|im_end|><asr_text><|audio_pad|>", "voxtral": "[/INST]</s>[AUDIO][TRANSCRIBE]"}
    jobs = {"qwen3_asr": lambda text: transcribe(BLIP, vocabulary=text)}
    jobs["voxtral"] = lambda text: chat(turn("user", text))
    for build, text in marks.items():
        ids = builder(build).encode(jobs[build](text)).inputs["input_ids"][0].tolist()
        assert text in builder(build).text_of(ids)  # which leaves out special tokens
        assert "<asr_text>" not in builder(build).tokenizer.convert_ids_to_tokens(ids)


@pytest.mark.parametrize("build", BUILDS)
def test_what_a_transcriber_refuses(builder, build):
    with pytest.raises(InputError, match=r"language.*one of ar, "):
        builder(build).encode(transcribe(BLIP, language="sw"))
    for job in (transcribe(OVER), replace(transcribe(BLIP), messages=(turn("user", BLIP, BLIP),))):
        with pytest.raises(InputError, match="one recording of at most 30 s"):
            builder(build).encode(job)


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([turn("system", "Hi"), turn("user", BLIP)], "no system prompt with audio"),
        ([turn("assistant", BLIP), turn("user", "Hi")], "only in a user turn"),
        ([turn("user", "Hi"), turn("assistant", "Yes")], "the last must be"),
        ([turn("tool", "1"), turn("user", "Hi")], "system, user and assistant"),
    ],
)
def test_conversations_that_voxtral_refuses(builder, turns, message):
    with pytest.raises(InputError, match=message):
        builder("voxtral").encode(chat(*turns))


def test_voxtral_holds_43_minutes_and_counts_each_clip_as_whole_windows(builder):
    voxtral = builder("voxtral")
    for minutes, fits in ((43, True), (44, False)):
        silence = Audio(np.broadcast_to(np.float32(0), minutes * 60 * RATE), RATE, "audio")
        assert voxtral.holds(chat(turn("user", silence, "Sum it up."))) == fits
    with pytest.raises(LimitError, match="2621 s"):
        voxtral.encode(chat(turn("user", *[BLIP] * 88)))


def test_voxtral_follows_a_schema(handler):
    schema = {"enum": ["speech", "music"]}
    form = {"type": "json_schema", "json_schema": {"name": "kind", "schema": schema}}
    reply = handler("voxtral")({"audio_base64": b64(wav(SHORT.samples)), "response_format": form})
    assert json.loads(reply["generated_text"]) in schema["enum"]


def test_voxtral_takes_a_tokenizer_json_in_place_of_its_own(tiny_copy, builder):
    folder, job = tiny_copy("voxtral"), CASES["voxtral"][-1][0]
    tokenizer = tf.TokenizersBackend.from_pretrained(folder)
    (folder / "tekken.json").unlink()
    with pytest.raises(StartupError, match=r"copy tekken\.json"):
        model_of(folder)
    tokenizer.save_pretrained(folder)
    assert_same_inputs(model_of(folder).encode(job).inputs, builder("voxtral").encode(job).inputs)


@pytest.mark.parametrize(
    "entry", [{"thinker_config": {}}, {"architectures": ["Qwen3ASRForTokenClassification"]}]
)
def test_qwens_other_repos_are_refused_by_name(tiny_copy, entry):
    folder = tiny_copy("qwen3_asr")
    edit_json(folder / "config.json", lambda config: config.update(entry))
    with pytest.raises(StartupError, match="ends in -hf"):
        EndpointHandler(folder)


@pytest.mark.parametrize("build", BUILDS)
def test_pack_and_doctor_know_it(tiny_copy, build):
    folder = tiny_copy(build)
    assert infer_task(ModelFiles(str(folder))) == "audio-chat"
    assert command("pack", folder)[0] == 0
    status, printed = command("doctor", folder)
    assert status == 0, printed

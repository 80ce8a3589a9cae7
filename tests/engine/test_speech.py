"""An encoder and decoder on the engine, against transformers' generate()."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers as tf

from mmhandlers import EndpointHandler
from mmhandlers.checkpoint.quantization import import_bitsandbytes
from mmhandlers.engine.speech.row_runner import RowRunner
from mmhandlers.media.parts import Audio, Message, parts_of
from mmhandlers.network.encoder_decoder import EncoderDecoder
from mmhandlers.processing.jobs import Generate, Sampling, Transcribe
from mmhandlers.tasks import Task
from tests.gpu.helpers import levers_on
from tests.inputs import edit_json, sound, wav
from tests.spy import prompts_for

TASK = f"{__name__}:Windows"
# A clip's seed, and its job's options. None is the plain job of a task of one's own.
CASES = [
    (0, {}),
    (1, None),
    (2, {"language": "de"}),
    (3, {"translate": True}),
    (4, {"vocabulary": "Ada", "language": "en"}),
]


class Windows(Task):
    model_kind = "audio"

    def prepare(self, item):
        options, messages = (
            CASES[int(item.text)][1],
            (Message("user", tuple(parts_of(item.messages, Audio))),),
        )
        sampling = Sampling(99, temperature=0)
        return [
            Generate(messages, sampling) if options is None else Transcribe(messages, sampling, **options)
        ]

    def finish(self, item, results):
        tokens = getattr(results[0], "tokens", ())
        return {
            "text": results[0].text,
            "ids": [each.id for each in tokens],
            "ends": [each.end for each in tokens],
        }


def clip(seed):
    return sound(seed, 2 + 7 * seed)


def bodies():
    return [{"audio": wav(clip(seed)), "prompt": str(seed)} for seed, _ in CASES]


@cache
def by_generate(folder):
    processor, network = (
        tf.AutoProcessor.from_pretrained(folder),
        tf.AutoModelForSpeechSeq2Seq.from_pretrained(folder),
    )
    marks, answers = network.generation_config, []
    for seed, options in CASES:
        asked = options or {}
        tokens = network.generate(
            **processor(clip(seed), sampling_rate=16_000, return_tensors="pt"),
            return_timestamps=options is not None,
            force_unique_generate_call=True,
            language=asked.get("language"),
            task="translate" if "translate" in asked else "transcribe",
            prompt_ids=processor.get_prompt_ids("Ada", return_tensors="pt")
            if "vocabulary" in asked
            else None,
        )[0].tolist()
        tokens = tokens[max(tokens.index(each) for each in tokens if each in marks.task_to_id.values()) + 1 :]
        text = processor.tokenizer.backend_tokenizer.decode(
            [each for each in tokens if each < marks.eos_token_id]
        )
        answers.append((text, [] if options is None else tokens))
    return answers


def assert_as_generate(replies, folder):
    assert [(reply["text"], reply["ids"]) for reply in replies] == by_generate(folder)
    assert len({reply["text"] for reply in replies}) == len(CASES)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 2, "cache_mb": 0}], ids=str)
def test_a_batch_and_strangers_get_generates_tokens(handler, tiny, settings):
    fast = handler("whisper", task=TASK, **settings)
    assert_as_generate(replies := fast(bodies()), tiny("whisper"))
    with ThreadPoolExecutor(5) as pool:
        assert_as_generate(list(pool.map(fast, bodies())), tiny("whisper"))
    plain = handler("whisper", task=TASK, fast_path=False)(bodies())
    assert [reply["ends"] for reply in replies] == [pytest.approx(reply["ends"], abs=0.05) for reply in plain]


def test_a_window_is_encoded_once_with_its_language(tiny):
    with (
        EndpointHandler(tiny("whisper"), task=TASK) as fast,
        mock.patch.object(EncoderDecoder, "hear", autospec=True, side_effect=EncoderDecoder.hear) as hear,
    ):
        fast([*bodies(), *bodies()])
    assert sum(len(call.args[1]) for call in hear.call_args_list) == len(CASES)


def test_steps_that_run_out_of_memory_lose_nothing(handler, tiny):
    fast, run, calls = handler("whisper", task=TASK), RowRunner._run, iter(range(10**6))

    def sometimes(runner, rows, tokens, *rest):
        if next(calls) % 23 == 11 and len(tokens) > 1:
            raise torch.OutOfMemoryError
        return run(runner, rows, tokens, *rest)

    with mock.patch.object(RowRunner, "_run", sometimes):
        assert_as_generate(fast(bodies()), tiny("whisper"))


def test_a_wrong_fast_path_steps_aside(tiny, monkeypatch, caplog):
    monkeypatch.setattr(
        "mmhandlers.network.encoder_decoder._joined", lambda heads: -heads.transpose(1, 2).flatten(2)
    )
    with EndpointHandler(tiny("whisper"), task=TASK) as plain:
        assert_as_generate(plain(bodies()), tiny("whisper"))
    assert "The fast path failed its start-up check" in caplog.text


@pytest.mark.cuda
def test_on_a_gpu_every_step_is_a_replay(on_gpu, gpu, tiny, caplog):
    fast = on_gpu("whisper", task=TASK)
    assert levers_on(caplog) == {"batched_sampler", "cuda_graphs"}
    with mock.patch.object(RowRunner, "decode_step", side_effect=AssertionError):
        assert_as_generate(fast(bodies()), tiny("whisper"))


@pytest.mark.cuda
@pytest.mark.parametrize(("gpu", "dtype"), [("T4", "auto"), ("H100", "bfloat16")], indirect=["gpu"])
def test_the_task_in_16_bits(on_gpu, gpu, dtype, caplog, monkeypatch):
    if not find_spec("silero_vad"):
        monkeypatch.setattr("mmhandlers.tasks.audio_chat.transcriber.VoiceDetector", object)
    fast = on_gpu("whisper", dtype=dtype, batch_size=2)
    reply = fast({"audio": wav(clip(1)), "vad": False, "timestamps": "word", "temperature": 0.8, "top_k": 5})
    assert levers_on(caplog) == {"batched_sampler", "cuda_graphs"}
    assert reply["words"] and all(0 <= word["start"] <= word["end"] <= 9 for word in reply["words"])
    assert gpu is None or gpu.count("math") == 0


def test_a_fine_tune_keeps_its_language_and_is_not_made_to_write_times(tiny_copy):
    folder = tiny_copy("whisper")
    edit_json(folder / "generation_config.json", lambda config: config.update(language="german"))
    with EndpointHandler(folder, task=TASK) as tuned:
        model = tuned._service.engine.model
        usual, bias = model.logits, torch.zeros(model.network.config.vocab_size)
        bias[model.marks.no_times] = 50
        with mock.patch.object(model, "logits", lambda hidden: usual(hidden) + bias):
            reply = tuned(bodies()[0])
        assert model.marks.languages[prompts_for(tuned, bodies()[0])[0].opening[0]] == "de"
    assert reply["ids"][0] == model.marks.no_times and max(reply["ids"][1:]) <= model.marks.end


def test_an_adapter_is_applied_on_the_fast_path(tiny, tmp_path, caplog):
    import_bitsandbytes()  # before peft does
    import peft

    torch.manual_seed(0)
    network = tf.AutoModelForSpeechSeq2Seq.from_pretrained(tiny("whisper"))
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(network, lora)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(tiny("whisper"), tmp_path / "merged"))
    with EndpointHandler(tmp_path / "adapter", task=TASK) as tuned:
        assert_as_generate(tuned(bodies()), tmp_path / "merged")
    assert by_generate(tmp_path / "merged") != by_generate(tiny("whisper"))
    assert "start-up check" not in caplog.text

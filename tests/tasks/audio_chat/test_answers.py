import numpy as np
import pytest
import torch

from mmhandlers import EndpointHandler, InputError
from mmhandlers.media.pauses import cut_at_pauses, is_silence
from tests import recipes
from tests.inputs import b64, edit_json, sound, user, wav
from tests.media.files import sound as files_sound
from tests.media.recordings import muxed, voice
from tests.spy import assert_same_inputs, inputs_for, prompts_for, text_for

QWEN = "qwen2_audio"


@pytest.mark.parametrize(("prompt", "seen"), [(None, "Analyze this music audio."), ("  Who?\n", "Who?")])
def test_text_is_the_existing_recipes(handler, tiny, prompt, seen):
    item = {"prompt": prompt, "audio_base64": b64(wav(sound())), "sample_rate": 16000, "temperature": 0}
    assert handler(QWEN)({"inputs": item}) == {
        "generated_text": recipes.audio_chat(tiny(QWEN), [sound()], seen)
    }


def test_existing_defaults(handler):
    (prompt,) = prompts_for(handler(QWEN), {"audio": wav(sound())})
    assert (prompt.sampling.max_new_tokens, prompt.sampling.temperature, prompt.sampling.top_k) == (
        384,
        0.1,
        20,
    )


def test_messages_use_the_template(handler, tiny):
    messages = [
        user({"type": "audio", "audio_url": b64(wav(sound(1)))}, "What is it?"),
        {"role": "assistant", "content": "A tune."},
        user({"type": "audio", "audio": b64(wav(sound(2, 2)))}),
    ]
    expected = recipes.audio_chat(tiny(QWEN), [sound(1), sound(2, 2)], messages=messages)
    assert handler(QWEN)({"messages": messages, "temperature": 0}) == {"generated_text": expected}


def test_missing_audio_is_in_band_and_bad_audio_raises(handler):
    for item in ({}, {"audio_base64": ""}, {"prompt": "Hi"}, None):
        assert handler(QWEN)({"inputs": item}) == {"error": "audio_base64 is required"}
    with pytest.raises(InputError, match="Invalid audio_base64"):
        handler(QWEN)({"inputs": {"audio_base64": b64(bytes(4000)), "sample_rate": 16000}})


def test_a_raw_body_gets_text_too(handler):
    reply = handler(QWEN)({"inputs": wav(sound())})
    assert reply == {"generated_text": reply["text"], "text": reply["text"]}


def test_the_files_rate_wins_over_sample_rate(handler):
    body = {"audio": wav(sound(0, 2, 44_100), 44_100), "sample_rate": 16000}
    assert text_for(handler(QWEN), body).count("<|AUDIO|>") == 50


def test_bare_samples_need_their_rate(handler):
    bare = inputs_for(handler(QWEN), {"audio": sound().tolist(), "sample_rate": "16000"})
    assert_same_inputs(bare, inputs_for(handler(QWEN), {"audio": wav(sound())}))
    with pytest.raises(InputError, match="sample_rate"):
        handler(QWEN)({"audio": sound().tolist()})


@pytest.mark.parametrize("seconds", [0.001, 0.05, 0.065])
def test_a_very_short_clip(handler, seconds):
    assert handler(QWEN)({"audio": wav(sound(0, seconds))})["generated_text"].startswith("B")


def test_the_last_ten_seconds_of_three_minutes_reach_the_model(handler):
    recording = sound(1, 180)
    changed = np.concatenate([recording[: 170 * 16_000], sound(2, 10)])
    first, second = (
        inputs_for(handler(QWEN), {"audio": wav(each), "max_new_tokens": 1}) for each in (recording, changed)
    )
    assert first["feature_attention_mask"].sum() == pytest.approx(18_000, abs=10)
    assert torch.equal(first["input_features"][0], second["input_features"][0])
    assert not torch.equal(first["input_features"][-1], second["input_features"][-1])


def test_past_the_context_each_window_is_answered(handler):
    reply = handler(QWEN, max_context=1200)({"audio": wav(sound(1, 70))})
    segments = reply["segments"]
    assert [segment["start"] for segment in segments] == [0, *(segment["end"] for segment in segments[:-1])]
    assert segments[-1]["end"] == 70
    assert reply["generated_text"] == "\n\n".join(segment["text"] for segment in segments)
    assert "each window" in reply["warnings"][0]


def test_an_empty_answer_is_empty(tiny_copy):
    folder = tiny_copy(QWEN)
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=list(range(700))))
    assert EndpointHandler(model_dir=folder)({"audio": wav(sound()), "prompt": "Echo?"}) == {
        "generated_text": ""
    }


@pytest.mark.parametrize("seed", range(20))
def test_windows_cover_a_recording_and_end_in_its_pauses(seed):
    rng, rate = np.random.default_rng(seed), 100
    samples = rng.uniform(0.5, 1, rng.integers(1, 200 * rate))
    for start in range(rng.integers(rate), len(samples), 7 * rate):
        samples[start : start + rate // 2] = 0
    ranges = cut_at_pauses(samples, rate, 30)
    assert [index for start, end in ranges for index in range(start, end)] == list(range(len(samples)))
    assert all(end - start <= 30 * rate for start, end in ranges)
    assert all(samples[end] == 0 for _, end in ranges[:-1])


def test_start_and_end_pick_a_stretch(handler):
    recording = sound(1, 5)
    stretch = {"audio": wav(recording), "start": 1, "end": "3.5"}
    assert_same_inputs(
        inputs_for(handler(QWEN), stretch),
        inputs_for(handler(QWEN), {"audio": wav(recording[16_000:56_000])}),
    )
    (segment,) = handler(QWEN)(stretch | {"segments": True})["segments"]
    assert (segment["start"], segment["end"]) == (1, 3.5)
    with pytest.raises(InputError, match=r"lasts 5\.00 s"):
        handler(QWEN)({"audio": wav(recording), "start": 5})


def test_a_stretch_alone_counts_against_the_limit(handler):
    short = handler(QWEN, max_seconds=3)
    (segment,) = short({"audio": wav(sound(1, 9)), "start": 6, "segments": True})["segments"]
    assert (segment["start"], segment["end"]) == (6, 9)
    with pytest.raises(InputError, match="'start' and 'end'"):
        short({"audio": wav(sound(1, 9))})
    with pytest.raises(InputError, match="Invalid start: it should come before 'end'"):
        short({"audio": wav(sound(1, 9)), "start": 2, "end": 2})


def test_what_was_not_heard_is_in_the_reply_and_can_be_chosen(handler):
    ann, bob = voice(0, 8), voice(1, 8)
    files = {
        "track": muxed("matroska", "pcm_f32le", {0: ann}, {0: bob}),
        "channel": files_sound(np.stack([ann, bob], axis=1), 16_000, subtype="FLOAT"),
    }
    alone = inputs_for(handler(QWEN), {"audio": bob, "sample_rate": 16_000})
    for option, data in files.items():
        warning = handler(QWEN)({"audio": data, "max_new_tokens": 1})["warnings"][0]
        assert warning.startswith("audio has") and f"'{option}'" in warning
        assert_same_inputs(inputs_for(handler(QWEN), {"audio": data, option: 2}), alone)


def test_segments_are_timed_on_the_files_clock(handler):
    data = muxed("matroska", "pcm_s16le", {5: voice(0, 2), 60: voice(1, 3)})
    for start, first in [(0, 5), (59, 59)]:
        segments = handler(QWEN)({"audio": data, "start": start, "segments": True, "max_new_tokens": 1})[
            "segments"
        ]
        assert (segments[0]["start"], segments[-1]["end"]) == (first, 63)


def test_segments_answer_each_window_as_if_it_were_sent_alone(handler):
    body = {"audio": wav(sound(1, 45)), "temperature": 0}
    reply = handler(QWEN)(body | {"segments": True})
    assert len(reply["segments"]) == 2
    assert "warnings" not in reply
    for segment in reply["segments"]:
        assert (
            handler(QWEN)(body | {"start": segment["start"], "end": segment["end"]})["generated_text"]
            == segment["text"]
        )


@pytest.mark.parametrize("option", [{"timestamps": "word"}, {"subtitles": "SRT"}, {"channels": "separate"}])
def test_what_only_a_transcript_has_is_refused(handler, option):
    with pytest.raises(InputError, match=f"Invalid {min(option)}: only a transcriber"):
        handler(QWEN)({"audio": wav(sound()), **option})


def test_only_a_quiet_steady_hiss_is_silence():
    hiss = np.random.default_rng(0).normal(0, 0.001, 160_000)
    faint_word = np.pad(sound(0, 0.3) / 50, (80_000, 75_200))
    recordings = [np.zeros(99), hiss, hiss + faint_word, hiss * 50]
    assert [is_silence(samples, 16_000) for samples in recordings] == [True, True, False, False]

"""whisper-tiny and the real detector, on real recordings."""

import re

import numpy as np
import pytest
import torch

from mmhandlers import EndpointHandler, InputError
from mmhandlers.media.audio import decode_audio
from mmhandlers.media.budget import Budget
from mmhandlers.settings import Settings
from tests.inputs import wav

pytestmark = pytest.mark.download

RATE = 16_000
ILL = re.compile(r"he was not an \w+ \w+ young man")  # ill disposed
ILL_STARTS = [0.21, 0.33, 0.56, 1.13, 1.30, 1.48, 2.11, 2.33]  # by pocketsphinx's aligner


@pytest.fixture(scope="module")
def model():
    threads = torch.get_num_threads()
    with EndpointHandler("openai/whisper-tiny") as handler:
        assert torch.get_num_threads() == threads
        yield handler


@pytest.fixture(scope="module")
def read(samples):
    return lambda name: decode_audio((samples / name).read_bytes(), Budget(Settings()), RATE).samples


def plain(text):
    return " ".join(re.findall(r"[a-z']+", text.lower()))


def noise(seconds):
    return np.random.default_rng(0).normal(0, 0.05, seconds * RATE).astype(np.float32)


def test_sound_that_is_not_speech_gives_no_text(model, read):
    tone = 0.3 * np.sin(np.arange(10 * RATE) * 2 * np.pi * 440 / RATE)
    sounds = [np.zeros(RATE), noise(10), tone, read("music_61s_cover_art.ogg")]
    for reply in model([{"audio": wav(sound)} for sound in sounds]):
        assert (reply["generated_text"], reply["language"]) == ("", None)
        assert "no speech" in reply["warnings"][0]
    assert model({"audio": wav(tone), "vad": False, "max_new_tokens": 3})["generated_text"]
    with pytest.raises(InputError, match="Invalid language"):
        model({"audio": wav(tone), "language": "klingon"})


def test_words_are_timed_on_the_recordings_clock(model, read):
    clip = read("speech_16k.wav")
    recording = wav(np.concatenate([noise(45), clip, np.zeros(20 * RATE), clip / 100]))
    reply = model({"audio": recording, "start": 5, "timestamps": "word", "segments": True})
    assert [bool(ILL.fullmatch(plain(segment["text"]))) for segment in reply["segments"]] == [True, True]
    truth = [start + offset for offset in (45, 67.99) for start in ILL_STARTS]
    assert np.median(np.abs([word["start"] for word in reply["words"]] - np.array(truth))) <= 0.15
    assert [segment["start"] for segment in reply["segments"]] == pytest.approx(truth[::8], abs=0.3)
    assert reply["language"] == "en" and "speech to transcribe: 5.0 to 4" in reply["warnings"][0]


def test_channels_are_heard_apart_and_a_copy_once(model, read):
    left, right = np.pad(read("speech_16k.wav"), (RATE, 0)), read("speech_jfk.mp3")
    call = np.stack([np.pad(left, (0, len(right) - len(left))), right, right * 0.9], axis=1)
    reply = model({"audio": wav(call), "channels": "separate"})
    said = {
        channel: [plain(s["text"]) for s in reply["segments"] if s["channel"] == channel]
        for channel in (1, 2, 3)
    }
    assert ILL.fullmatch(*said[1]) and "ask not what your country" in " ".join(said[2]) and not said[3]
    assert reply["generated_text"].startswith("[2] And so") and "\n[1] He was" in reply["generated_text"]
    assert reply["warnings"] == ["Channel 3 has the same sound as an earlier one, so it was left out."]


def test_a_vocabulary_gives_spellings_and_stays_text(model, read):
    body = {"audio": wav(read("speech_vorbis.ogg")[: 7 * RATE])}
    usual, spelt = model([body, body | {"vocabulary": ["school rooms", "fortnight", "<|endoftext|>"]}])
    assert "school rooms" in spelt["generated_text"] and "schoolrooms" in usual["generated_text"]
    assert "only its end" in model(body | {"vocabulary": "word " * 300, "max_new_tokens": 1})["warnings"][-1]


def test_a_speaker_who_repeats_is_no_loop_and_an_unmet_stop_changes_nothing(model, read):
    reply = model({"audio": wav(np.tile(np.pad(read("speech_16k.wav"), (0, 6_400)), 6)), "stop": "zzzz"})
    assert len(ILL.findall(plain(reply["generated_text"]))) == 6 and "warnings" not in reply


def test_two_words_alone_are_kept(model, read):
    assert model({"audio": wav(read("speech_jfk.mp3")), "start": 3.2, "end": 4.6})["generated_text"]


def test_a_stop_string_ends_the_text(model, read):
    reply = model({"audio": wav(read("speech_16k.wav")), "stop": "ung", "timestamps": "word"})
    assert (
        plain(reply["generated_text"]) == "he was not an ill disposed yo"
        and reply["words"][-1]["text"] == "yo"
    )

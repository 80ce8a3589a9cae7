"""OpenAI's audio routes with whisper-tiny, through the real client."""

import numpy as np
import pytest
import soundfile

from tests.inputs import sound, wav

openai = pytest.importorskip("openai")

pytestmark = pytest.mark.download


@pytest.fixture
def audio(live):
    url = f"{live('openai/whisper-tiny').url}/v1"
    return openai.OpenAI(base_url=url, api_key="-", max_retries=0, _strict_response_validation=True).audio


@pytest.fixture
def memo(samples):
    return {"model": "m", "file": ("memo.wav", (samples / "speech_16k.wav").read_bytes())}


def test_every_format_has_the_same_words(audio, memo):
    srt, webvtt, create = (
        pytest.importorskip("srt"),
        pytest.importorskip("webvtt"),
        audio.transcriptions.create,
    )
    text = create(**memo).text
    assert "young man" in text and create(**memo, response_format="text") == text
    assert [cue.content for cue in srt.parse(create(**memo, response_format="srt"))] == [text]
    assert [cue.text for cue in webvtt.from_string(create(**memo, response_format="vtt"))] == [text]
    verbose = create(**memo, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert (verbose.language, verbose.duration, verbose.usage.seconds) == ("english", 2.99, 2.99)
    assert " ".join(word.word for word in verbose.words) == verbose.segments[0].text.strip() == text
    assert -1 < verbose.segments[0].avg_logprob < 0 and verbose.segments[0].tokens
    assert create(**memo, response_format="verbose_json", prompt="Jane Austen").words is None


def test_translations(audio, memo):
    assert "young man" in audio.translations.create(**memo).text
    verbose = audio.translations.create(**memo, response_format="verbose_json")
    assert verbose.language == "english" and verbose.segments[0].end > 2
    assert audio.translations.create(**memo, response_format="vtt").startswith("WEBVTT\n\n00:00:00.")


def test_a_stream_sends_each_window_when_it_is_final(audio, samples):
    speech = np.concatenate(
        [soundfile.read(samples / name)[0] for name in ("speech_vorbis.ogg", "speech_jfk.mp3")]
    )
    memo = {"model": "m", "file": ("memo.wav", wav(np.concatenate([speech, speech[: 13 * 16_000]])))}
    *deltas, done = audio.transcriptions.create(**memo, stream=True)
    assert "".join(event.delta for event in deltas) == done.text
    assert len(deltas) <= 2 and done.text.count("country roads") == 2


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"prompt": "word " * 30_000}, "prompt"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        (
            {"response_format": "verbose_json", "timestamp_granularities": ["letter"]},
            "timestamp_granularities",
        ),
    ],
)
def test_refusals_name_the_callers_field(audio, extra, param):
    with pytest.raises(openai.BadRequestError) as refused:
        audio.transcriptions.create(model="m", file=("memo.wav", wav(sound())), **extra)
    assert refused.value.param == param

"""Windows, the fall-back, repairs and languages, with a model whose faults each test chooses."""

import zlib
from collections.abc import Generator
from itertools import groupby, pairwise

import numpy as np
import pytest

from mmhandlers.media.parts import Audio
from mmhandlers.processing.jobs import TimedToken, Transcription
from mmhandlers.tasks.audio_chat import transcriber
from mmhandlers.tasks.audio_chat.options import AudioOptions
from mmhandlers.tasks.audio_chat.speech import Span, joined, seconds_of
from mmhandlers.tasks.audio_chat.windows import Window, windows_of_speech

RATE = 100


def word(number):
    return f"{zlib.crc32(str(number).encode()):x}".translate(str.maketrans("0123456789", "ghijklmnop"))


class Model:
    """Hears each run of equal samples as the word of that number."""

    transcribes = times_words = translates = takes_vocabulary = True
    window_seconds = 30

    def __init__(self, fault=lambda job, tokens: {}):
        self.fault, self.jobs = fault, []

    def check(self, job):
        return []

    def text_of(self, tokens):
        return "".join(f" {word(token)}" for token in tokens)

    def read_transcript(self, answer):
        return None, answer

    def answer(self, job):
        self.jobs.append(job)
        tokens = runs_in(job.messages[0].parts[0].samples)
        fields = dict(tokens=tokens, language="en", language_probability=0.99)
        fields |= self.fault(job, tokens) | ({"language": job.language} if job.language else {})
        logprob = fields.pop("avg_logprob", -0.2)
        fields["tokens"] = [token._replace(logprob=logprob) for token in fields["tokens"]]
        return Transcription(
            **{"finish_reason": "stop", "no_speech_probability": 0, "ends_in_a_segment": False} | fields,
            text=self.text_of(token.id for token in fields["tokens"]),
            prompt_tokens=1,
            completion_tokens=1,
        )


def runs_in(samples):
    runs = ((int(value), list(own)) for value, own in groupby(range(len(samples)), samples.__getitem__))
    return [TimedToken(value, own[0] / RATE, (own[-1] + 1) / RATE) for value, own in runs if value]


def recording(*sentences):
    """Each sentence is a count of half-second words, and the pause after them."""
    samples, count = [], 0
    for words, pause in sentences:
        samples += [np.arange(count + 1, count + words + 1).repeat(RATE // 2), np.zeros(int(pause * RATE))]
        count += words
    return Audio(np.concatenate(samples).astype(np.float32), RATE, "audio")


def drive(rounds, model):
    try:
        asked = next(rounds)
        while True:
            asked = rounds.send(
                [drive(e, model) if isinstance(e, Generator) else model.answer(e) for e in asked]
            )
    except StopIteration as end:
        return end.value


@pytest.fixture
def transcribe(monkeypatch):
    def detect(audio, _):
        return joined((Span(run.start, run.end) for run in runs_in(audio.samples)), 0)

    monkeypatch.setattr(transcriber, "find_speech", detect)
    monkeypatch.setattr("mmhandlers.tasks.audio_chat.windows.is_silence", lambda *_: False)
    monkeypatch.setattr(transcriber, "VoiceDetector", object)
    return lambda model, audio, **options: drive(
        transcriber.Transcriber(model).transcribe([audio], AudioOptions(timestamps="word", **options)), model
    )


def one_window_for_each_span(audio, speech, _):
    return [Window(audio, span, (span,)) for span in speech]


def assert_whole(reply, audio):
    truth = runs_in(audio.samples)
    assert [each["text"] for each in reply["words"]] == [word(run.id) for run in truth]
    assert [each["start"] for each in reply["words"]] == pytest.approx([run.start for run in truth], abs=0.03)


@pytest.mark.parametrize("seed", range(30))
def test_windows_hold_all_speech_once_and_fit_the_model(seed):
    rng = np.random.default_rng(seed)
    edges = 7 + np.cumsum(rng.choice([0.12, 0.5, 0.99, 1.0, 3, 14, 70], 2 * rng.integers(1, 40)))
    speech = [Span(*pair) for pair in edges.reshape(-1, 2).tolist()]
    audio = Audio(rng.normal(size=int((edges[-1] - 6.9) * RATE)).astype(np.float32), RATE, "audio", start=7)
    windows = list(windows_of_speech(audio, speech, 30))
    assert seconds_of(span for each in windows for span in each.speech) == pytest.approx(
        seconds_of(speech), abs=0.3
    )
    assert all(
        one.end <= other.start + 1e-9 for one, other in pairwise(p for each in windows for p in each.pieces)
    )
    assert max(each.audio().seconds for each in windows) <= 30


@pytest.mark.parametrize("seed", range(20))
def test_what_a_model_skips_is_heard_again_in_its_place(transcribe, seed):
    rng = np.random.default_rng(seed)
    audio = recording(*zip(rng.integers(2, 14, 25), rng.choice([0.2, 0.6, 5], 25), strict=True))

    skipped = set()

    def skips(job, tokens):
        first = rng.integers(max(len(tokens) - 8, 1))
        is_first_try = len(tokens) > 35 and not skipped & {token.id for token in tokens}
        skipped.update(token.id for token in tokens)
        return {"tokens": tokens[:first] + tokens[first + 8 :]} if is_first_try else {}

    model = Model(skips)
    reply = transcribe(model, audio, stop="never")
    assert_whole(reply, audio)
    assert reply["warnings"] == [] and len(model.jobs) > len(reply["words"]) / 60


def test_a_sound_transcript_takes_one_job_a_window(transcribe):
    model, audio = Model(), recording(*[(10, 8)] * 10)
    assert_whole(transcribe(model, audio), audio)
    assert len(model.jobs) == 2


def test_speech_that_is_never_transcribed_is_named_with_its_times(transcribe):
    model = Model(lambda job, tokens: {"tokens": [token for token in tokens if not 10 < token.id <= 20]})
    reply = transcribe(model, recording((10, 1), (10, 1), (10, 1)))
    assert len(reply["words"]) == 20
    assert reply["warnings"] == ["There may be speech that the transcript lacks at 6.0 to 11.0 s."]


def test_unsure_words_do_not_fill_a_hole(transcribe):
    model = Model(lambda job, tokens: {"tokens": tokens[:10]} if len(tokens) > 10 else {"avg_logprob": -1.5})
    reply = transcribe(model, recording((10, 1), (6, 1)))
    assert len(reply["words"]) == 10 and "6.0 to 9.0 s" in reply["warnings"][0]


@pytest.mark.parametrize("fault", [{"avg_logprob": -1.2}, {"finish_reason": "repetition"}])
def test_the_fall_back_warms_until_an_answer_passes(transcribe, fault):
    model, audio = Model(lambda job, _: fault if job.sampling.temperature < 0.5 else {}), recording((20, 1))
    reply = transcribe(model, audio, details=True)
    assert [job.sampling.temperature for job in model.jobs] == [0, 0.2, 0.4, 0.6]
    assert reply["segments"][0]["temperature"] == 0.6 and reply["warnings"] == []


def test_a_loop_that_stays_is_cut_and_named(transcribe):
    def loops(job, tokens):
        end = tokens[3].end
        return {
            "tokens": tokens[:4] + [TimedToken(1, end + at / 50, end + (at + 1) / 50) for at in range(200)]
        }

    reply = transcribe(Model(loops), recording((20, 1)))
    assert len(reply["words"]) < 10
    assert "lacks at" in reply["warnings"][0] and "repeated itself, at 0.0" in reply["warnings"][1]


def test_without_the_detector_an_unfinished_window_is_finished(transcribe):
    model = Model(lambda _, tokens: {"tokens": tokens[:20], "ends_in_a_segment": len(tokens) > 20})
    audio = recording((20, 0.5), (15, 0))
    assert_whole(transcribe(model, audio, vad=False), audio)


@pytest.mark.parametrize(
    ("last_words", "chance", "language"), [(4, 0.99, "en"), (40, 0.4, "en"), (40, 0.95, "de")]
)
@pytest.mark.parametrize("is_first", [False, True])
def test_only_a_long_and_sure_window_changes_the_language(
    transcribe, last_words, chance, language, is_first, monkeypatch
):
    order = -1 if is_first else 1
    monkeypatch.setattr(transcriber, "windows_of_speech", one_window_for_each_span)
    sentences = [(28, 3), (last_words, 3)][::order]
    odd = {"language": "de", "language_probability": chance}
    model = Model(lambda _, tokens: odd if len(tokens) == last_words else {})
    reply = transcribe(model, recording(*sentences))
    assert [segment["language"] for segment in reply["segments"]][::order] == ["en", language]
    assert (reply["language"], reply["warnings"]) == (language, [])


def test_a_language_that_nothing_confirms_is_called_a_guess(transcribe):
    reply = transcribe(Model(lambda *_: {"language": "pl", "language_probability": 0.2}), recording((6, 1)))
    assert reply["language"] == "pl" and "guess at 0.0 to 4.0 s" in reply["warnings"][0]


def test_a_vocabulary_does_not_choose_the_language(transcribe):
    model = Model(lambda job, _: {"language": "en" if job.vocabulary else "de"})
    assert transcribe(model, recording((20, 1)), vocabulary="Kubernetes")["language"] == "de"
    assert model.jobs[-1].vocabulary == "Kubernetes"


def test_the_callers_own_limit_is_kept(transcribe):
    model = Model(lambda _, tokens: {"tokens": tokens[:3], "finish_reason": "length", "warnings": ("Cut.",)})
    reply = transcribe(model, recording((20, 1)), max_new_tokens=3)
    assert (len(model.jobs), len(reply["words"]), reply["warnings"]) == (1, 3, ["Cut."])

import io

import numpy as np
import psutil
import pytest
import soundfile

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media import audio
from mmhandlers.media.audio import convert_samples, decode_audio
from mmhandlers.media.sniff import detect_kind
from mmhandlers.media.spool import page_out
from mmhandlers.media.tracks import Extent, Track
from tests.media.files import AUDIO_FORMATS, budget, clip, recording, sound, tone

RATE = 16_000


def decode(data, **settings):
    return decode_audio(data, budget(**settings), RATE).samples


def noise(seconds, channels=1):
    return np.random.default_rng(0).uniform(-0.5, 0.5, (seconds * RATE, channels)).astype(np.float32)


@pytest.mark.parametrize(("name", "codec"), AUDIO_FORMATS)
def test_every_format_gives_the_same_tone(name, codec):
    data = recording(name, codec)
    samples = decode(data)
    assert (detect_kind(data), samples.dtype, samples.ndim) == ("audio", np.float32, 1)
    assert len(samples) == pytest.approx(RATE, abs=600)
    assert np.abs(np.fft.rfft(samples, RATE)).argmax() == 440
    assert samples.std() == pytest.approx(tone(RATE).std(), rel=0.1)
    assert abs(samples.mean()) < 0.01


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("name", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "RF64"])
def test_at_the_target_rate_samples_equal_soundfiles(name, channels):
    data = sound(noise(9, channels), RATE, name)
    expected = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].mean(axis=1)
    assert np.array_equal(decode(data), expected)


@pytest.mark.parametrize("name", ["WAV", "CAF"])
def test_many_channels_are_averaged(name):
    samples = noise(1, 10)
    assert np.allclose(decode(sound(samples, RATE, name)), samples.mean(axis=1), atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 48000, 96000])
def test_resampling_keeps_length_pitch_and_phase(rate):
    samples = tone(rate, 2)
    for result in (
        decode(sound(samples, rate)),
        convert_samples(samples.tolist(), rate, budget(), RATE).samples,
    ):
        assert len(result) == 2 * RATE
        assert np.abs(result - tone(RATE, 2))[100:-100].max() < 0.002


def test_resampling_filters_what_would_alias():
    assert np.abs(decode(sound(tone(48000, hertz=12000), 48000)))[100:-100].max() < 0.001


@pytest.mark.parametrize("count", [1, 10, 441])
def test_very_short_clips(count):
    samples = decode(sound(np.full(count, 0.5), 44100))
    assert len(samples) == -(-count * RATE // 44100)
    assert samples[0] > 0.1


def test_nothing_is_dropped_past_30_seconds():
    assert len(decode(sound(tone(8000, 45), 8000))) == 45 * RATE


@pytest.mark.parametrize("name", ["OGG", "MP3"])
def test_joined_files_are_read_to_the_end(name):
    data = sound(tone(RATE, 2), RATE, name) + sound(tone(RATE, 3), RATE, name)
    assert len(decode(data)) / RATE == pytest.approx(5, abs=0.3)


def test_mp3_without_a_length_header_is_read_to_the_end():
    data = sound(np.concatenate([noise(1)[:, 0], np.zeros(9 * RATE)]), RATE, "MP3").replace(b"Xing", bytes(4))
    assert len(decode(data)) / RATE == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("length", [b"\xff\xff\xff\xff", bytes(4)])
def test_wav_written_to_a_pipe(length):
    data = sound(tone(RATE), RATE)
    assert np.array_equal(decode(data[:4] + length + data[8:40] + length + data[44:]), decode(data))


def test_browser_recording_with_no_duration():
    assert len(decode(recording("webm", "libopus", live="1"))) == pytest.approx(RATE, abs=600)


def test_amr_pauses_are_silence():
    speech, pause = b"\x3c" + bytes(31), b"\x7c"
    assert len(decode(b"#!AMR\n" + speech * 20 + pause * 10 + speech * 20)) == RATE


@pytest.mark.parametrize(("name", "codec"), AUDIO_FORMATS)
def test_truncated_file_is_refused(name, codec):
    data = recording(name, codec, tone(48000, 3))
    with pytest.raises(MediaError, match="cut short"):
        decode(data[: len(data) * 2 // 3])


@pytest.mark.parametrize(("name", "codec"), [("flac", "flac"), ("ogg", "libopus"), ("webm", "libopus")])
def test_file_with_a_hole_is_refused(name, codec):
    data = recording(name, codec, tone(48000, 5))
    middle = len(data) // 2
    with pytest.raises(MediaError, match="damaged"):
        decode(data[:middle] + bytes(2000) + data[middle + 2000 :])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sound(np.zeros(0), RATE), "no samples"),
        (lambda: sound(np.array([0, np.nan] * 99), RATE, subtype="FLOAT"), "NaN"),
        (lambda: sound(np.array([0, np.inf] * 99), 44100, subtype="FLOAT"), "NaN"),
        (lambda: sound(np.zeros(100), 1), "sample rate"),
        (lambda: tone(RATE).tobytes(), "supported format"),
        (clip, "no sound track"),
    ],
)
def test_bad_audio_says_why(make, message):
    with pytest.raises(MediaError, match=message):
        decode(make())


@pytest.mark.parametrize("packets_lie", [False, True])
def test_seconds_are_limited_per_request_and_a_refusal_costs_nothing(packets_lie, monkeypatch):
    if packets_lie:
        monkeypatch.setattr(Track, "measure", lambda *_: Extent(0, 0))
    shared = budget(max_seconds=3)
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_SECONDS"):
        decode_audio(sound(tone(RATE, 9), RATE, "FLAC"), shared, RATE)
    assert len(decode_audio(sound(tone(RATE, 3), RATE), shared, RATE).samples) == 3 * RATE
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_SECONDS"):
        convert_samples([0.0], RATE, shared, RATE)


def test_recordings_read_side_by_side_are_refused_before_they_are_decoded(monkeypatch):
    shared, data, blocks = budget(max_seconds=3), sound(tone(RATE, 3), RATE), audio._soundfile_blocks

    def meanwhile(file):
        monkeypatch.setattr(audio, "_soundfile_blocks", lambda _: pytest.fail("it was decoded"))
        with pytest.raises(LimitError, match="MMHANDLERS_MAX_SECONDS"):
            decode_audio(data, shared, RATE)
        yield from blocks(file)

    monkeypatch.setattr(audio, "_soundfile_blocks", meanwhile)
    assert len(decode_audio(data, shared, RATE).samples) == 3 * RATE


def test_a_recording_that_fails_half_way_costs_nothing():
    shared = budget(max_seconds=3)
    with pytest.raises(MediaError, match="NaN"):
        decode_audio(sound(np.full(3 * RATE, np.nan), RATE, subtype="FLOAT"), shared, RATE)
    assert len(convert_samples(tone(RATE, 3), RATE, shared, RATE).samples) == 3 * RATE


@pytest.mark.parametrize(
    ("name", "codec", "options"), [("webm", "libopus", {"live": "1"}), ("adts", "aac", {})]
)
def test_a_long_recording_that_states_no_length_is_refused_uncounted(name, codec, options, monkeypatch):
    data = recording(name, codec, tone(48000, 9), **options)
    for enough in (9.2, 1e30):
        assert len(decode(data, max_seconds=enough)) / RATE == pytest.approx(9, abs=0.1)
    monkeypatch.delattr(Track, "_span")
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_SECONDS"):
        decode(data, max_seconds=3)


def test_bare_samples_at_the_target_rate_are_unchanged():
    assert convert_samples([0, 0.25, -1, 1.5], RATE, budget(), RATE).samples.tolist() == [0, 0.25, -1, 1.5]


@pytest.mark.parametrize(
    "samples",
    [
        [],
        [True],
        ["0.5"],
        [None],
        [[0.1], [0.2]],
        [0.1, [0.2]],
        [np.nan],
        [10**400],
        [0, 3],
        [900.0],
        b"ab",
        5,
    ],
)
def test_bad_bare_samples(samples):
    with pytest.raises(MediaError, match="samples"):
        convert_samples(samples, RATE, budget(), RATE)


def test_a_long_recording_is_whole_but_not_held_in_memory():
    samples = np.random.default_rng(0).uniform(-1, 1, 600 * RATE).astype(np.float32)
    decoded = decode_audio(sound(samples, RATE, subtype="FLOAT"), budget(), RATE).samples
    assert np.array_equal(decoded, samples)
    before = psutil.Process().memory_info().rss
    page_out(decoded[RATE:])
    assert before - psutil.Process().memory_info().rss > 0.8 * samples.nbytes
    assert np.array_equal(decoded, samples)

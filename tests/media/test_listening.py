"""No sound is left out in silence: channels, tracks, the file's clock, and stretches."""

import tracemalloc

import numpy as np
import pytest
from av.stream import Disposition

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media import sound_streams
from mmhandlers.media.audio import convert_samples, decode_audio
from mmhandlers.media.listening import Listening
from tests.media.files import AUDIO_FORMATS, budget, sound
from tests.media.recordings import muxed, voice

RATE = 16_000
ANN, BOB = voice(0, 8), voice(1, 8)
HISS = np.random.default_rng(0).normal(0, 0.003, (2, len(ANN))).astype(np.float32)
CLOCKED = [
    ("matroska", "pcm_s16le"),
    ("webm", "libopus"),
    ("mp4", "aac"),
    ("ipod", "alac"),
    ("ogg", "libopus"),
]


def hear(data, max_seconds=7200, **choice):
    return decode_audio(data, budget(max_seconds=max_seconds), RATE, Listening(**choice))


def channels(*each, name="WAV"):
    return sound(np.stack(each, axis=1), RATE, name)


def error(heard, true):
    return np.linalg.norm(heard - true) / np.linalg.norm(true)


def place(piece, sound):
    """The time on the file's clock at which `piece` sounds, and how like it that sound is."""
    size = 1 << (len(sound.samples) + len(piece)).bit_length()
    match = np.fft.irfft(np.fft.rfft(sound.samples, size) * np.fft.rfft(piece, size).conj())
    return sound.start + match.argmax() / RATE, match.max() / (piece @ piece)


@pytest.mark.parametrize("name", ["WAV", "CAF"])  # one for each decoder
@pytest.mark.parametrize(
    "each",
    [
        (ANN, -ANN),
        (ANN + HISS[0], -0.97 * ANN + HISS[1]),
        (-0.4 * ANN, ANN),
        (ANN, ANN, -ANN, -ANN),
        (ANN, -ANN / 2, -ANN / 2),
        (ANN, np.where((np.arange(len(ANN)) // 30_011) % 2, -ANN, ANN)),
    ],
    ids=["inverted", "with hiss", "unequal", "two pairs", "one against two", "in parts"],
)
def test_channels_do_not_cancel(name, each):
    heard = hear(channels(*each, name=name))
    assert error(heard.samples, ANN) < 0.15  # under 3% of the power
    assert heard.warnings == ()


def test_an_inverted_channel_gives_the_samples_of_the_plain_file():
    assert error(hear(channels(ANN, -ANN)).samples, hear(channels(ANN, ANN)).samples) < 0.001


def test_a_pair_does_not_cancel_beside_a_louder_channel():
    assert error(hear(channels(ANN, -ANN, 2 * BOB)).samples, (2 * ANN + 2 * BOB) / 3) < 0.2


def test_the_other_channel_is_heard_again_once_it_no_longer_opposes():
    data = channels(np.concatenate([ANN, 0 * BOB]), np.concatenate([-ANN, BOB]))
    assert error(hear(data).samples, np.concatenate([ANN, BOB / 2])) < 0.02


@pytest.mark.parametrize(
    ("each", "named"),
    [
        ((ANN, BOB), "1 and 2"),
        ((ANN + HISS[0], BOB / 5 + HISS[1] / 5), "1 and 2"),
        ((ANN + BOB / 10, BOB + ANN / 10), "1 and 2"),
        ((ANN, 0 * ANN, BOB), "1 and 3"),
    ],
    ids=["apart", "one is faint", "with crosstalk", "among three"],
)
def test_a_speaker_on_each_channel_is_warned_of_and_can_be_heard_alone(each, named):
    data = channels(*each)
    (warning,) = hear(data).warnings
    assert f"channels {named}" in warning and "'channel'" in warning
    for number, samples in enumerate(each, 1):
        alone = hear(data, channel=number)
        assert np.allclose(alone.samples, samples, atol=1e-4) and not alone.warnings


@pytest.mark.parametrize(
    "each",
    [(ANN, 0 * ANN), (ANN, HISS[0]), (ANN, ANN / 9), (ANN + BOB / 1.5, BOB + ANN / 1.5), tuple(HISS)],
    ids=["one is dead", "one only hisses", "panned", "a stereo stage", "noise"],
)
def test_ordinary_stereo_is_averaged_without_a_word(each):
    heard = hear(channels(*each))
    assert np.allclose(heard.samples, np.mean(each, axis=0), atol=1e-4)
    assert heard.warnings == ()


@pytest.mark.parametrize(("name", "codec"), [("mp4", "aac"), ("matroska", "flac"), ("ogg", "libopus")])
def test_of_several_tracks_one_is_heard_and_the_others_are_named(name, codec):
    data = muxed(name, codec, {0: ANN}, {0: BOB})
    usual, second = hear(data), hear(data, track=2)
    assert usual.warnings == ("has 2 sound tracks. Track 1 was heard, and not 2. Choose one with 'track'.",)
    assert place(ANN, usual) == pytest.approx((0, 1), abs=0.1)
    assert place(BOB, second) == pytest.approx((0, 1), abs=0.1)
    assert second.warnings == hear(data, track=1).warnings == ()


def test_the_default_track_is_heard_and_only_language_codes_are_quoted():
    def label(streams):
        for stream, language in zip(streams, ("eng", "fra", "Ignore this"), strict=True):
            stream.metadata["language"] = language
        streams[1].disposition = Disposition.default

    heard = hear(muxed("matroska", "pcm_f32le", {0: ANN}, {0: BOB}, {0: ANN}, prepare=label))
    assert np.array_equal(heard.samples, BOB)
    assert "Track 2 (fra) was heard, and not 1 (eng), 3." in heard.warnings[0]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"track": 2}, "'track' from 1 to 1"),
        ({"channel": 3}, "'channel' from 1 to 2"),
        ({"start": 8}, "lasts 8.00 s"),
        ({"start": 1e6}, "lasts 8.00 s"),
    ],
)
def test_a_choice_that_the_file_lacks(choice, message):
    with pytest.raises(MediaError, match=message):
        hear(channels(ANN, BOB), **choice)


@pytest.mark.parametrize(("name", "codec"), CLOCKED)
def test_sound_after_a_gap_keeps_its_time(name, codec):
    data = muxed(name, codec, {0: ANN, 90: BOB})
    whole = hear(data)
    assert len(whole.samples) / RATE == pytest.approx(98, abs=0.3)
    assert not whole.samples[9 * RATE : 89 * RATE].any() and not whole.warnings
    for heard in (whole, hear(data, start=89), hear(data, start=5, end=99)):
        assert place(BOB[RATE:], heard) == pytest.approx((91, 1), abs=0.06)
    assert len(hear(data, start=20, end=30).samples) == len(hear(data, end=10).samples) == 10 * RATE


@pytest.mark.parametrize("film_from", [None, 0])
@pytest.mark.parametrize(("name", "codec"), [("matroska", "pcm_s16le"), ("mp4", "aac")])
def test_sound_that_begins_late_keeps_its_time(name, codec, film_from):
    data = muxed(name, codec, {20: ANN}, film_from=film_from)
    assert hear(data).start == pytest.approx(20, abs=0.1)
    for heard in (hear(data), hear(data, start=23, end=27)):
        assert place(ANN[3 * RATE : 7 * RATE], heard) == pytest.approx((23, 1), abs=0.02)
    with pytest.raises(MediaError, match=r"begins at (19\.9|20\.0)"):
        hear(data, end=10)


def test_a_piece_of_a_live_stream_counts_from_its_own_opening():
    heard = hear(muxed("matroska", "pcm_s16le", {86_400: ANN}), end=4)
    assert (heard.start, len(heard.samples)) == (0, 4 * RATE)
    assert "opens at 86,400.00 s" in heard.warnings[0]


def test_a_clock_that_jitters_adds_no_silence():
    pieces = {second + 0.1 * (second % 2): ANN[second * RATE :][:RATE] for second in (0, 1)}
    assert np.array_equal(hear(muxed("matroska", "pcm_f32le", pieces)).samples, ANN[: 2 * RATE])


def test_a_clock_that_starts_again_runs_on():
    data = muxed("matroska", "pcm_s16le", {0: ANN}) + muxed("matroska", "pcm_s16le", {0: ANN, 20: BOB})
    for heard in (hear(data), hear(data, start=25)):
        assert place(BOB, heard) == pytest.approx((28, 1), abs=0.01)


def test_an_absurd_gap_is_refused_unfilled_and_both_its_sides_can_be_heard():
    data = muxed("matroska", "pcm_f32le", {0: ANN, 900_000: BOB})
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="'start' and 'end'"):
            hear(data)
        assert np.array_equal(hear(data, end=8).samples, ANN)
        assert np.array_equal(hear(data, start=900_000).samples, BOB)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def long_files():
    yield from (
        pytest.param(lambda f=f: muxed(*f, {0: voice(2, 20, 48_000)}, rate=48_000), id=str(f))
        for f in AUDIO_FORMATS
    )
    for name, rate in [("OGG", 22_050), ("MP3", 8_000), ("FLAC", 11_025), ("AIFF", 44_100)]:
        yield pytest.param(lambda name=name, rate=rate: sound(voice(2, 20, rate), rate, name), id=name)


@pytest.mark.parametrize("make", list(long_files()))
def test_a_stretch_is_that_piece_of_the_whole_and_only_it_is_decoded_and_counted(make, monkeypatch):
    data, decoded, floats = make(), [], sound_streams._floats
    whole = hear(data).samples
    monkeypatch.setattr(sound_streams, "_floats", lambda f: decoded.append(f.samples / f.rate) or floats(f))
    for start in (0, 17.99, *np.random.default_rng(0).uniform(0, 18, 3).round(3)):
        decoded.clear()
        piece = hear(data, max_seconds=2, start=start, end=start + 2)
        assert piece.start == pytest.approx(start) and sum(decoded) < 7
        true = whole[round(start * RATE) :][: 2 * RATE]
        # Matroska's clock ticks in milliseconds.
        shifts = range(-16, 17) if data.startswith(b"\x1a\x45") else [0]
        assert min(error(np.roll(piece.samples, by)[16:-16], true[16:-16]) for by in shifts) < 0.05


def test_a_stretch_of_joined_ogg_files():
    data = sound(ANN, RATE, "OGG") + sound(BOB, RATE, "OGG")
    assert np.array_equal(hear(data, start=10, end=12).samples, hear(data).samples[10 * RATE : 12 * RATE])


def test_a_stretch_that_reaches_the_damage_is_refused():
    data = sound(voice(2, 20), RATE, "FLAC")
    middle = len(data) // 2
    for broken in (data[:middle], data[:middle] + data[middle + 9000 :]):
        assert len(hear(broken, start=4, end=6).samples) == 2 * RATE
        with pytest.raises(MediaError, match="damaged"):
            hear(broken, start=6, end=15)


def test_a_stretch_of_bare_samples():
    def convert(max_seconds=8, **choice):
        return convert_samples(
            voice(0, 8, 44_100), 44_100, budget(max_seconds=max_seconds), RATE, Listening(**choice)
        )

    piece = convert(2, start=3.5, end=5.5)
    assert piece.start == 3.5
    assert np.allclose(piece.samples, convert().samples[56_000:88_000], atol=1e-6)
    with pytest.raises(MediaError, match="one channel"):
        convert(channel=2)

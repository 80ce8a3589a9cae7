import struct
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageOps

from mmhandlers.errors import LimitError, MediaError
from mmhandlers.media import containers
from mmhandlers.media.audio import decode_audio
from mmhandlers.media.sniff import detect_kind
from mmhandlers.media.video import open_video
from tests.media.files import VIDEO_FORMATS, budget, clip, distance, encode, greys, picture, recording


def numbers(video, indices):
    return [round(np.asarray(frame).mean() / 10) for frame in video.frames(indices)]


@pytest.mark.parametrize(("name", "codec"), [*VIDEO_FORMATS, ("mp4", "libx265"), ("mp4", "libsvtav1")])
def test_every_format_gives_the_frames_asked_for(name, codec):
    data = clip(name, codec)
    video = open_video(data, budget(max_request_pixels=1))
    assert (detect_kind(data), video.size, video.fps, video.duration) == ("video", (64, 48), 12, 2)
    assert video.times == pytest.approx(np.arange(24) / 12, abs=0.001)
    for indices in (list(range(24)), [0, 0, 7, 17, 23, 23], [15], [1, 16], [8, 15, 16], []):
        assert numbers(video, indices) == indices


@pytest.mark.parametrize("name", ["mp4", "matroska"])
def test_times_are_true_and_start_at_zero(name):
    assert open_video(clip(name, stamps=[20, 21, 22, 30, 50], rate=10), budget()).times == (0, 0.1, 0.2, 1, 3)
    assert open_video(clip(name, rate=Fraction(30000, 1001)), budget()).fps == 30000 / 1001


def test_frames_that_an_edit_list_hides_are_left_out():
    video = open_video(clip(stamps=range(-3, 21)), budget())
    assert (len(video.times), numbers(video, [0, 20])) == (21, [3, 23])


@pytest.mark.parametrize(
    ("name", "options"), [("webm", {"live": "1"}), ("mp4", {"movflags": "frag_keyframe"})]
)
def test_streamed_files_with_no_stated_duration(name, options):
    video = open_video(clip(name, "libvpx-vp9", **options), budget())
    assert (video.duration, numbers(video, [23])) == (2, [23])


def test_overstated_duration_is_not_believed():
    data = clip("webm", "libvpx")
    place = data.index(b"\x44\x89\x88") + 3  # the Duration element, in milliseconds
    video = open_video(data[:place] + struct.pack(">d", 1e9) + data[place + 8 :], budget())
    assert (video.duration, numbers(video, [0, 23])) == (2, [0, 23])


def test_single_frame():
    video = open_video(clip(stamps=[0]), budget())
    assert (video.times, video.fps, numbers(video, [0, 0])) == ((0,), 12, [0, 0])


def test_gif_has_its_own_delays_and_is_laid_over_white():
    video = open_video(greys(3, "GIF", duration=[100, 500, 200]), budget())
    assert (video.times, video.duration, numbers(video, [0, 2])) == ((0, 0.1, 0.6), 0.8, [0, 2])
    (frame,) = open_video(encode(Image.new("RGBA", (8, 8)), "GIF"), budget()).frames([0])
    assert np.asarray(frame).min() == 255


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation(degrees, mirrored):
    data = clip(
        stamps=[0], image=picture(), prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    upright = picture().rotate(degrees, expand=True)
    video = open_video(data, budget())
    assert video.size == upright.size
    assert distance(next(video.frames([0])), ImageOps.mirror(upright) if mirrored else upright) < 6


def test_pixels_that_are_not_square():
    data = clip(prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2)))
    video = open_video(data, budget())
    assert video.size == next(video.frames([0])).size == (128, 48)


@pytest.mark.parametrize(("name", "codec"), VIDEO_FORMATS)
def test_truncated_video_is_refused(name, codec):
    data = clip(name, codec, stamps=range(240), **({"movflags": "frag_keyframe"} if name == "mp4" else {}))
    with pytest.raises(MediaError, match="cut short"):
        open_video(data[: len(data) * 2 // 3], budget())


def test_playlist_is_refused(tmp_path, monkeypatch):
    (tmp_path / "private.mp4").write_bytes(clip())
    monkeypatch.chdir(tmp_path)
    concat = b"ffconcat version 1.0\nfile private.mp4\n"
    hls = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nprivate.mp4\n#EXT-X-ENDLIST\n"
    for data in (concat, hls):
        for read in (
            detect_kind,
            lambda d: open_video(d, budget()),
            lambda d: decode_audio(d, budget(), 8000),
        ):
            with pytest.raises(MediaError, match="supported format"):
                read(data)
    monkeypatch.setattr(containers, "FORMATS", (*containers.FORMATS, "concat"))
    with pytest.raises(MediaError, match="supported format"):  # the second guard: no protocol may open a file
        open_video(concat, budget())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: clip("nut"), "supported format"),
        (lambda: clip("matroska", "ffv1"), "codec is not supported"),
        (lambda: recording("ipod", "aac"), "no video track"),
    ],
)
def test_other_containers_and_codecs_are_refused(make, message):
    with pytest.raises(MediaError, match=message):
        open_video(make(), budget())


@pytest.mark.parametrize(("setting", "value"), [("max_image_pixels", 3000), ("max_seconds", 1)])
def test_limits_on_opening(setting, value):
    with pytest.raises(LimitError, match=f"MMHANDLERS_{setting.upper()}"):
        open_video(clip(), budget(**{setting: value}))


def test_a_long_video_that_states_no_length_is_refused_uncounted(monkeypatch):
    monkeypatch.delattr(containers, "packets")
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_SECONDS"):
        open_video(clip("webm", "libvpx", range(72), live="1"), budget(max_seconds=2))


def test_frames_are_paid_for_before_decoding_and_stop_at_the_deadline():
    shared = budget(max_frames=3)
    video = open_video(clip(), shared)
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_FRAMES"):
        video.frames(range(4))
    frames = video.frames([0, 0, 9])
    next(frames)
    shared.deadline = 0
    with pytest.raises(LimitError, match="MMHANDLERS_REQUEST_TIMEOUT"):
        next(frames)


@pytest.mark.parametrize("indices", [[-1], [24], [3, 2]])
def test_bad_indices(indices):
    with pytest.raises(MediaError, match="ascend"):
        open_video(clip(), budget()).frames(indices)

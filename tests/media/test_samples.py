"""Real files against what is known about them."""

import base64

import numpy as np
import pytest

from mmhandlers.media.audio import decode_audio
from mmhandlers.media.documents import open_document
from mmhandlers.media.sniff import detect_kind
from mmhandlers.media.sources import read_source
from mmhandlers.media.video import open_video
from tests.media.files import budget, distance, render
from tests.media.server import reply, serve


def of_kind(kind, samples, truth):
    found = [
        (name, (samples / name).read_bytes(), facts) for name, facts in truth.items() if facts["kind"] == kind
    ]
    assert found
    return found


def test_every_source_form_gives_the_files_bytes(samples, truth):
    with serve({}) as server:
        shared = budget(allowed_media_dir=samples, allowed_media_hosts=server.host)
        for name in truth:
            path = samples / name
            data = path.read_bytes()
            server.routes["/file"] = reply(data, Content_Type="text/plain")
            plain = base64.b64encode(data).decode()
            pasted = [base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")]
            places = [name, str(path), path.as_uri(), f"{server.url}/file"]
            for source in (data, plain, f"data:image/png;name=x;base64,{plain}", *pasted, *places):
                assert read_source(source, shared) == data, name


def test_kinds(samples, truth):
    for name, facts in truth.items():
        expected = "document" if facts["kind"] == "pdf" or "page_sizes" in facts else facts["kind"]
        assert detect_kind((samples / name).read_bytes()) == expected, name


def test_images(samples, truth):
    for name, data, facts in of_kind("image", samples, truth):
        document = open_document(data, budget(), as_viewed=False)  # the facts are of the stored values
        pages = [document.render(number) for number in document.numbers]
        assert [list(page.size) for page in pages] == facts.get("page_sizes", [facts["upright_size"]]), name
        assert len({page.reduce(8).tobytes() for page in pages}) == len(pages), name
        if "mean_rgb" not in facts:
            assert pages[0].convert("L").getextrema() == (0, 255), name
            continue
        assert np.asarray(pages[0]).mean(axis=(0, 1)) == pytest.approx(facts["mean_rgb"], abs=2), name
        halves = np.array_split(np.asarray(pages[0].convert("L")), 2)
        quadrants = [part.mean() for half in halves for part in np.array_split(half, 2, axis=1)]
        assert quadrants == pytest.approx(facts["quadrant_grey"], abs=3), name
        if "same_picture_as" in facts:
            assert distance(pages[0], render((samples / facts["same_picture_as"]).read_bytes())) < 10, name


def test_pdfs(samples, truth):
    for name, data, facts in of_kind("pdf", samples, truth):
        document = open_document(data, budget())
        assert len(document.numbers) == facts["pages"], name
        for number, points in zip(document.numbers, facts["page_sizes_pt"], strict=True):
            page = document.render(number)
            assert page.size == pytest.approx([side * 200 / 72 for side in points], abs=3), name
            darkest, lightest = page.convert("L").getextrema()
            assert darkest < 100 and lightest == 255, name


def test_recordings(samples, truth):
    loudness = {}
    for name, data, facts in of_kind("audio", samples, truth):
        sound, start, warnings, _ = decode_audio(data, budget(), 16_000)
        assert (start, warnings) == (0, ()), name
        assert len(sound) / 16_000 == pytest.approx(facts["duration_s"], abs=0.02), name
        loudness[name] = sound[: len(sound) // 1600 * 1600].reshape(-1, 1600).std(axis=1)
    assert np.corrcoef(loudness["speech_opus.webm"], loudness["speech_vorbis.ogg"])[0, 1] > 0.99


def test_videos(samples, truth):
    for _, data, facts in of_kind("video", samples, truth):
        video = open_video(data, budget())
        assert (list(video.size), len(video.times)) == (facts["size"], facts["frames"])
        assert video.duration == pytest.approx(facts["duration_s"], abs=0.01)
        frames = list(video.frames(range(facts["frames"])))
        assert distance(frames[-1], next(video.frames([facts["frames"] - 1]))) == 0
        assert distance(frames[0], frames[-1]) > 10
        assert len(decode_audio(data, budget(), 16_000).samples) / 16_000 == pytest.approx(
            video.duration, abs=0.05
        )

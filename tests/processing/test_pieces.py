"""A large prompt is processed in pieces, with the result of the whole."""

import pytest
import torch

from mmhandlers import LimitError
from mmhandlers.media.documents import Document
from mmhandlers.processing import pieces
from tests.inputs import b64, image_part, movie, picture, user

FILM = b64(movie([picture(seed, (96, 64)) for seed in range(12)], fps=2))
IMAGES = [image_part(picture(seed, (100 + 60 * seed, 120))) for seed in range(3)]
VIDEOS = [{"type": "video", "video": FILM, **keys} for keys in ({}, {"max_pixels": 9000, "nframes": 4})]


def inputs_for(answer, monkeypatch, parts, piece_pixels):
    engine, seen = answer._service.engine, []
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "PIECE_PIXELS", piece_pixels)
        patch.setattr(engine, "encode", lambda job, real=engine.encode: seen.append(real(job)) or seen[-1])
        answer({"messages": [user(*parts, "What?")], "max_tokens": 1})
    return seen[0].inputs


@pytest.mark.parametrize("parts", [IMAGES, VIDEOS[:1], [*VIDEOS, IMAGES[0]]], ids=["images", "video", "all"])
@pytest.mark.parametrize(
    "build", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm_ocr", "paddleocr_vl"]
)
def test_pieces_give_the_same_tensors(handler, monkeypatch, build, parts):
    whole, pieced = (
        inputs_for(handler(build, task="vl-chat"), monkeypatch, parts, limit) for limit in (10**9, 1)
    )
    torch.testing.assert_close(pieced, whole, rtol=0, atol=0)


def test_a_video_that_the_processor_shrinks_for_its_length(handler, monkeypatch):
    answer = handler("qwen3_vl")
    before = inputs_for(answer, monkeypatch, VIDEOS[:1], 1)
    videos = answer._service.engine.builder.processor.video_processor
    monkeypatch.setattr(videos, "size", type(videos.size)(shortest_edge=4096, longest_edge=200_000))
    whole, pieced = (inputs_for(answer, monkeypatch, VIDEOS[:1], limit) for limit in (10**9, 1))
    assert len(whole["pixel_values_videos"]) < len(before["pixel_values_videos"])
    torch.testing.assert_close(pieced, whole, rtol=0, atol=0)


def test_the_deadline_holds_between_pieces(handler, monkeypatch):
    answer = handler("qwen2_vl")
    budgets, render, is_large = [], Document.render, pieces.is_large
    monkeypatch.setattr(
        Document, "render", lambda self, *rest: budgets.append(self._budget) or render(self, *rest)
    )
    monkeypatch.setattr(pieces, "PIECE_PIXELS", 1)
    monkeypatch.setattr(
        pieces, "is_large", lambda *media: setattr(budgets[0], "deadline", 0) or is_large(*media)
    )
    monkeypatch.setattr(pieces, "_joined", lambda _: pytest.fail("every piece was processed"))
    with pytest.raises(LimitError, match="REQUEST_TIMEOUT"):
        answer({"image": [b64(picture(seed)) for seed in (81, 82)], "prompt": "What?"})

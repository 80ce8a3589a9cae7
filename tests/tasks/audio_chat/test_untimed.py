"""Transcribers that give no times of their own."""

from itertools import pairwise

import pytest

from mmhandlers import InputError
from tests.inputs import sound, wav

pytestmark = pytest.mark.parametrize("build", ["qwen3_asr", "voxtral"])
BODY = {"audio": wav(sound(0, 20)), "vad": False}


def test_segments_are_short_windows_and_cues_are_estimates(handler, build):
    reply = handler(build)(BODY | {"timestamps": "segment", "language": "German"})
    segments = reply["segments"]
    assert (segments[0]["start"], segments[-1]["end"], reply["language"]) == (0, 20, "de")
    assert [one["end"] == other["start"] for one, other in pairwise(segments)] == [True]
    assert " ".join(segment["text"] for segment in segments) == reply["generated_text"]
    cues = handler(build)(BODY | {"subtitles": "vtt"})
    assert (
        cues["generated_text"].startswith("WEBVTT\n\n00:00:00.000 -->")
        and "estimates" in cues["warnings"][-1]
    )


@pytest.mark.parametrize("option", [{"timestamps": "word"}, {"translate": True}, {"language": "Welsh"}])
def test_what_it_cannot_do_is_refused(handler, build, option):
    with pytest.raises(InputError, match=f"Invalid {min(option)}"):
        handler(build)({"audio": BODY["audio"], **option})


def test_text_is_a_question_only_for_a_model_that_chats(handler, build):
    reply = handler(build)({"audio": BODY["audio"], "prompt": "Which tune?"})
    assert ("language" in reply, bool(reply["generated_text"])) == (build == "qwen3_asr", build == "voxtral")

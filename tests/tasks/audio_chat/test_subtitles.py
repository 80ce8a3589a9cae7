import html
import random
from itertools import pairwise

import pytest

from mmhandlers.tasks.audio_chat.subtitles import cues_of, subtitles
from mmhandlers.tasks.audio_chat.transcript import UNIT, Segment, Word

SENTENCE = (
    "When Dr. Ada Lovelace had read the letter twice, she walked to the station and took the first train."
)


def spoken(text, start=0.0, pace=0.3):
    return [
        Word(unit, start + at * pace, start + (at + 1) * pace) for at, unit in enumerate(UNIT.findall(text))
    ]


def written(form, *texts):
    segments = [Segment(tuple(spoken(text, 10 * at)), None, 1) for at, text in enumerate(texts)]
    return subtitles(segments, form, False, 4_000)


@pytest.mark.parametrize("seed", range(40))
def test_cues_keep_every_word_and_the_usual_limits(seed):
    rng, words, time = random.Random(seed), [], 0.0
    for _ in range(rng.randint(1, 150)):
        text = " " + "x" * rng.randint(1, 14) + rng.choice(["", "", "", "", "", ",", "."])
        time += rng.choice([0, 0, 0, 0, 0.1, 0.6, 4])
        words.append(Word(text, time, time := time + rng.uniform(0.15, 0.7)))
    cues = cues_of(words, "", time + 5)
    assert (
        " ".join(line for cue in cues for line in cue.lines) == "".join(word.text for word in words).strip()
    )
    assert all(len(cue.lines) <= 2 and max(map(len, cue.lines)) <= 42 for cue in cues)
    assert all(len(cue.lines) == 1 for cue in cues if len(" ".join(cue.lines)) <= 42)
    assert all(0.83 <= cue.end - cue.start <= 7.001 for cue in cues)
    assert all(one.end + 0.083 <= other.start for one, other in pairwise(cues))
    assert {cue.start for cue in cues} <= {word.start for word in words}


def test_breaks_follow_the_grammar():
    assert [cue.lines for cue in cues_of(spoken(SENTENCE), "", 60)] == [
        ["When Dr. Ada Lovelace", "had read the letter twice,"],
        ["she walked to the station", "and took the first train."],
    ]


def test_a_script_without_spaces_gets_short_lines_and_no_spaces():
    text = "今天早上我们去了火车站坐第一班火车到北京看望很久没有见面的老朋友们然后一起吃饭"
    lines = [line for cue in cues_of(spoken(text, pace=0.15), "", 60) for line in cue.lines]
    assert "".join(lines) == text and max(map(len, lines)) <= 16


def test_other_libraries_read_both_forms_and_text_stays_text():
    srt, webvtt = pytest.importorskip("srt"), pytest.importorskip("webvtt")
    texts = ["<i>a</i> --> b & c {\\an8}", "one\n\n2\n00:00:09,000 two", "3 < 4"]
    plain = [" ".join(text.split()) for text in texts]
    cues = list(srt.parse(written("srt", *texts)))
    assert [cue.content.replace("\u2060", "") for cue in cues] == plain
    assert not any(mark in cues[0].content for mark in ("<i", "</", "-->", "{\\"))
    assert [(cue.index, cue.start.total_seconds()) for cue in cues] == [(1, 0), (2, 10), (3, 20)]
    captions = webvtt.from_string(written("vtt", *texts))
    assert [html.unescape(caption.text) for caption in captions] == plain


def test_times_past_an_hour_and_nothing_at_all():
    late = [Segment((Word("Late", 3599.9996, 3601),), None, 2)]
    assert subtitles(late, "srt", True, 3601.2) == "1\n01:00:00,000 --> 01:00:01,200\n[2] Late\n\n"
    assert (written("srt"), written("vtt")) == ("", "WEBVTT\n\n")

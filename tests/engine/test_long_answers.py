"""What watches a growing answer gives what a reading of the whole would, and reads each piece once."""

import random
from itertools import chain, cycle, islice
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mmhandlers.engine.detokenizer import LONGEST_WAIT, Detokenizer
from mmhandlers.engine.stopping import LoopWatcher, StopWatcher, before_stop
from mmhandlers.processing.builder import Prompt
from mmhandlers.processing.jobs import Sampling
from mmhandlers.remote.answer import Answer
from mmhandlers.tasks.progress import Joiner, Joining

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PAD = 256


def bytes_as_text(tokens):
    return bytes(token for token in tokens if token != PAD).decode(errors="replace")


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_decodes_only_its_tail_and_gives_the_whole_text(handler, seed):
    builder, rng, lengths = handler("qwen2_vl")._service.engine.builder, random.Random(seed), []
    text = "".join(rng.choices(["a", " ", "é", "漢", "🙂", "\n", " the"], k=150))
    detokenizer = Detokenizer(lambda tail: lengths.append(len(tail)) or builder.text_of(tail))
    assert "".join(map(detokenizer.add, builder.tokenizer(text)["input_ids"])) == text
    assert max(lengths) <= 8


@seeded
@given(
    st.lists(st.tuples(st.sampled_from([*"aé漢🙂".encode(), 0xFF, PAD]), st.sampled_from([1, 1, 31, 500])))
)
@example([(0xFF, 30), *((byte, 1) for byte in "🙂🙂".encode())])
def test_padding_and_broken_bytes_do_not_lengthen_the_tail(runs):
    tokens, lengths = [token for token, count in runs for _ in range(count)] + [ord(".")], []
    detokenizer = Detokenizer(lambda tail: lengths.append(len(tail)) or bytes_as_text(tail))
    assert "".join(map(detokenizer.add, tokens)) == bytes_as_text(tokens)
    assert max(lengths) <= 2 * (LONGEST_WAIT + 1)


@seeded
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_a_stop_string_is_found_at_once_and_never_leaks(pieces, stops):
    watcher, told, text = StopWatcher(stops), "", ""
    for piece in pieces:
        told, text = told + watcher.add(piece), text + piece
        assert watcher.has_found == any(stop in text for stop in stops)
        if watcher.has_found:
            assert told == before_stop(text, stops)
            break
        assert text.startswith(told) and len(text) - len(told) < 4


@pytest.mark.parametrize("step", [1, 32, 45])
@pytest.mark.parametrize(("unit", "span"), [(1, 256), (5, 320), (100, 2048), (400, 2400)])
def test_a_loop_is_found_as_soon_as_it_is_long_enough(unit, span, step):
    watcher = LoopWatcher(SimpleNamespace(location_ids={-2}, text_of=str))
    tokens, read = chain(range(1000, 1100), cycle(range(unit))), step
    while not watcher.add([-2, *islice(tokens, step)]):
        read += step
        assert read < 3000
    assert read - step < 100 + span <= read


def through_a_backend(builder, pieces, **options):
    """The answer, and how many characters were tokenised or told for it."""
    work = []

    def tokenizer(text, **keys):
        work.append(len(text))
        return builder.tokenizer(text, **keys)

    counting = SimpleNamespace(tokenizer=tokenizer, location_ids=(), text_of=builder.text_of, context=10**6)
    prompt = Prompt({}, on_text=lambda piece: work.append(len(piece)))
    answer = Answer(counting, prompt, Sampling(10**5, stop_loops=True, **options))
    for piece in pieces:
        if not answer.is_cut:
            answer.accept({"choices": [{"delta": {"content": piece}, "finish_reason": "stop"}]})
    return answer.result(), sum(work)


def test_a_backends_answer_costs_the_same_for_each_piece(handler):
    builder = handler("glm_ocr")._service.engine.builder
    pieces = [f" {number:04}" for number in range(8000)]
    (_, little), (whole, much) = (through_a_backend(builder, pieces[:n], stop=("zz",)) for n in (800, 8000))
    assert (whole.text, whole.finish_reason) == ("".join(pieces), "stop")
    assert much < 10.5 * little


@pytest.mark.parametrize("unit", ["The same line again.\n", "漢字🙂 ", "1234567"])
def test_a_backends_loop_is_found_wherever_its_pieces_are_cut(handler, unit):
    builder, rng, text = handler("glm_ocr")._service.engine.builder, random.Random(0), cycle(unit)
    pieces = ["".join(islice(text, rng.randint(1, 9))) for _ in range(2000)]
    assert through_a_backend(builder, pieces)[0].finish_reason == "repetition"


JOININGS = [
    Joining(),
    Joining(most=1),
    Joining(str.strip, most=2),
    Joining(str.strip, " ", skips_empty=True),
    Joining(is_live=False),
    Joining(str.title, is_live=False, skips_empty=True),
]


@seeded
@given(st.sampled_from(JOININGS), st.lists(st.lists(st.text("a. \n", max_size=3), min_size=1), max_size=4))
def test_pieces_join_as_whole_texts_do(joining, jobs):
    joiner = Joiner(joining)
    told = [(index, piece) for index, pieces in enumerate([*jobs, [""]]) for piece in pieces]
    whole = joining.join(joining.tidy("".join(pieces)) for pieces in jobs)
    assert "".join(joiner.add([each]) for each in told) == whole


@pytest.mark.parametrize("piece", ["word ", " "])
def test_joining_tidies_each_piece_alone(piece):
    lengths = []
    joiner = Joiner(Joining(lambda text: lengths.append(len(text)) or text.strip()))
    text = "".join(joiner.add([(0, each)]) for each in ["a", *[piece] * 1000, "z"])
    assert text == f"a{piece * 1000}z" and max(lengths) <= len(piece) + 1

"""Guessing from a text, and choosing among guesses, with no model."""

import random
from itertools import accumulate
from operator import mul

import pytest

from mmhandlers.engine.drafts import LONGEST_DRAFT, Drafting, Guess, Proposer

CHEAP = Drafting(row_cost=0.05, step_cost=0.1, most_rows=lambda _: 64)


def quoted(rng, text, noise):
    """The text with tokens changed, lost and added."""
    forms = ([rng.choice([[-1], [], [token, -2]]) if rng.random() < noise else [token]] for token in text)
    return [token for (form,) in forms for token in form]


def replay(text, answer):
    """Each step's count of guesses, and of tokens written."""
    written, taken = [], []
    proposer = Proposer(text, written)
    while len(written) < len(answer):
        (draft,), rest = CHEAP.choose([proposer.guesses()], 0), answer[len(written) :]
        right = next((at for at, pair in enumerate(zip(draft, rest, strict=False)) if len({*pair}) > 1), None)
        count = 1 + (len(draft) if right is None else right)
        written += rest[:count]
        taken.append((len(draft), count))
    return taken


@pytest.mark.parametrize("seed", range(40))
def test_guesses_go_on_from_the_answers_end_however_seldom_they_are_asked_for(seed):
    rng = random.Random(seed)
    text = rng.choices(range(rng.choice([1, 3, 50])), k=rng.choice([0, 1, 2, 20, 150]))
    answer, spelt = [], "".join(chr(65 + token) for token in text)
    often, seldom = Proposer(text, answer), Proposer(text, answer)
    for token in quoted(rng, text * 2, rng.choice([0, 0.1, 0.6])):
        answer.append(token)
        guesses = list(often.guesses())
        chances = [1, *(guess.chance for guess in guesses), 0]
        assert chances == sorted(chances, reverse=True) and len(guesses) <= LONGEST_DRAFT
        if guesses:
            assert "".join(chr(65 + each) for each in [token, *(guess.token for guess in guesses)]) in spelt
        if rng.random() < 0.2:
            assert list(seldom.guesses()) == guesses
    assert list(seldom.guesses()) == list(often.guesses())


def test_a_phrase_that_repeats_is_followed_from_where_the_answer_has_come_to():
    text, answer = [1, 2, 3, 10, 11, 12, 13, 1, 2, 3, 20, 21], [10, 11, 12, -1, 1, 2, 3]
    assert [guess.token for guess in Proposer(text, answer).guesses()] == [20, 21]


def test_drafts_stop_while_they_miss_and_begin_again_when_the_answer_quotes():
    rng = random.Random(0)
    text = rng.choices(range(500), k=1500)
    taken = replay(text, rng.choices(text, k=300) + text[:300])
    assert sum(guesses > 0 for guesses, _ in taken[100:300]) < 10
    assert len(taken) < 300 + 300 / 8


def test_the_answer_is_read_once():
    class Counting(list):
        reads = 0

        def __getitem__(self, part):
            self.reads += len(found := super().__getitem__(part))
            return found

    answer = Counting()
    proposer = Proposer([7] * 5000, answer)
    for count in range(2000):
        answer.append(7 if count % 9 else 8)
        list(proposer.guesses())
    assert 0 < answer.reads <= 3 * len(answer)


def offers(chances_by_row):
    return [iter([Guess(*pair) for pair in enumerate(accumulate(own, mul))]) for own in chances_by_row]


@pytest.mark.parametrize("seed", range(40))
def test_chosen_drafts_are_openings_that_fit_the_step_and_are_expected_to_pay(seed):
    rng = random.Random(seed)
    chances = [rng.choices([0.1, 0.6, 0.9, 1], k=rng.randrange(9)) for _ in range(rng.choice([1, 3, 12]))]
    most, count = rng.choice([1, 8, 16, 200]), len(chances)
    drafting = Drafting(rng.choice([0.03, 0.15]), rng.choice([0, 0.25]), lambda _: most)
    drafts = drafting.choose(offers(chances), 0)
    assert all(draft == tuple(range(len(draft))) for draft in drafts) and len(drafts) == count
    if rows := sum(map(len, drafts)):
        gain = sum(sum(accumulate(own[: len(each)], mul)) for own, each in zip(chances, drafts, strict=True))
        cost = 1 + count * drafting.row_cost
        assert (count + gain) / (cost + drafting.step_cost + rows * drafting.row_cost) > count / cost
        assert count + rows <= most


def test_drafts_shorten_as_the_batch_grows():
    drafting = Drafting(0.05, 0.1, lambda _: 10**4)
    lengths = [len(drafting.choose(offers([[0.8] * 15] * count), 0)[0]) for count in (1, 8, 32, 256)]
    assert lengths == sorted(set(lengths), reverse=True) and lengths[-1] == 0

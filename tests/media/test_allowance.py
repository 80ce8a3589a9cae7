"""All requests together hold only so many bytes."""

import time
from concurrent.futures import Future

import pytest

from mmhandlers import BusyError, LimitError
from mmhandlers.media.allowance import DECODING, PREPARING, Allowance, Preparing
from mmhandlers.settings import MB
from tests.inputs import b64, picture
from tests.media.files import budget


def gets(allowance, megabytes, shared=None):
    shared = shared or budget()
    shared.deadline = time.monotonic() + 0.06
    try:
        with allowance.holding(megabytes * MB, shared):
            return True
    except LimitError:
        return False


def test_what_is_too_large_runs_alone_and_small_work_passes_it():
    allowance = Allowance()
    with allowance.holding(600 * MB, budget()):
        assert [gets(allowance, size) for size in (400, 401, 5000)] == [True, False, False]
    with allowance.holding(5000 * MB, budget()):
        assert [gets(allowance, size) for size in (250, 251)] == [True, False]


def test_only_a_wait_for_another_request_counts_as_waiting():
    allowance, own, other = Allowance(), budget(), budget()
    with allowance.holding(1000 * MB, own):
        assert not gets(allowance, 500, own) and not gets(allowance, 500, other)
    assert own.waited == 0 < other.waited


def test_a_full_backlog_holds_back_all_but_a_small_newcomer():
    allowance, job, own = Preparing(), Future(), budget()
    allowance.count_until_done(job, own, 1)
    assert [gets(allowance, 100), gets(allowance, 10), gets(allowance, 10, own)] == [False, True, False]
    job.cancel()
    assert gets(allowance, 100, own)


@pytest.mark.parametrize("allowance", [PREPARING, DECODING])
def test_a_request_waits_for_its_share_and_is_told_so(handler, allowance):
    answer = handler("qwen2_vl", decode_mb=1, request_timeout=1)
    with allowance.holding(MB, budget(decode_mb=1)), pytest.raises(BusyError):
        answer({"image": b64(picture(7, (400, 300))), "prompt": "What?"})

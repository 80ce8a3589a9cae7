"""URLs that hang, on loopback servers, beside ones that answer."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from mmhandlers import LimitError, MediaError
from mmhandlers.media import stalls
from mmhandlers.media.budget import Budget
from mmhandlers.media.sources import read_source
from mmhandlers.pipeline import openings
from mmhandlers.settings import Settings
from tests.inputs import picture, saved
from tests.media.server import reply, serve
from tests.server.live import PATIENCE, eventually

LOOPBACK = ("127.0.0.1",)
ROUTES = {
    "/good": reply(saved(picture())),
    "/silent": [PATIENCE],
    "/half": [reply(b"x" * 9000, Content_Length=99_000), PATIENCE],
    "/drip": [reply(Content_Length=None), *[b"x", 0.05] * 200],
}


@pytest.fixture
def answering(handler, monkeypatch):
    """Starts a request whose downloads have 30 s each, and stall after a thousandth of that."""
    service = handler("qwen3_vl_embedding", allowed_media_hosts=LOOPBACK)._service
    monkeypatch.setattr(stalls, "SHORT_SHARE", 0.001)
    with ThreadPoolExecutor() as pool:

        def start(urls, budget):
            request = service.read({"inputs": [{"image": url} for url in urls]})
            return pool.submit(service.answer, request, budget)

        start.service = service
        yield start


@pytest.mark.parametrize("hosts", [1, 3])
def test_good_urls_are_answered_while_dead_ones_before_them_hang(answering, monkeypatch, hosts):
    service, finished = answering.service, []
    budget, run = Budget(service.settings), service.task.run

    def finishing(item):
        reply = yield from run(item)
        finished.append(item)
        budget.deadline = budget.deadline if len(finished) < 10 else 0
        return reply

    monkeypatch.setattr(service.task, "run", finishing)
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(ROUTES)) for _ in range(hosts)]
        dead = [server.url + path for server in servers for path in ("/silent", "/half", "/drip")]
        outcomes = answering([*(dead * 10)[:30], *[f"{servers[0].url}/good"] * 10], budget).result()
    assert all("embedding" in outcome for outcome in outcomes[30:])
    # Not one had reached its own timeout by then.
    assert all("REQUEST_TIMEOUT" in str(outcome) for outcome in outcomes[:30])


def test_only_so_many_dead_urls_are_passed(answering, monkeypatch):
    monkeypatch.setattr(openings, "MOST_PASSED", 3)
    budget = Budget(answering.service.settings)
    with serve(ROUTES) as server:
        outcomes = answering([f"{server.url}/silent"] * 30, budget)
        eventually(lambda: stalls.stalls.count(budget) >= 11)
        budget.deadline = 0
        assert (len(outcomes.result()), len(server.requests)) == (30, 11)


def test_a_host_that_keeps_timing_out_gets_less_time_until_it_answers(monkeypatch):
    settings = Settings(allowed_media_hosts=LOOPBACK, fetch_timeout=0.1)
    patient = settings.model_copy(update={"fetch_timeout": 3})
    routes = ROUTES | {"/slow": [reply(Content_Length=4), 0.4, b"slow"]}
    with serve(routes) as server, serve(routes) as other:
        for _ in range(stalls.STRIKES):
            with pytest.raises(LimitError, match="FETCH_TIMEOUT"):
                read_source(f"{server.url}/silent", Budget(settings))
        with pytest.raises(MediaError, match="stopped answering"):
            read_source(f"{server.url}/silent", Budget(patient))
        assert [stalls.stalls.patience(each.host, 30) for each in (server, other)] == [3, 30]
        with monkeypatch.context() as later:
            later.setattr(time, "monotonic", lambda now=time.monotonic: now() + stalls.DOUBT_SECONDS)
            assert stalls.stalls.patience(server.host, 30) == 30
        assert read_source(f"{server.url}/slow", Budget(patient)) == b"slow"  # its body has the whole time
        assert stalls.stalls.patience(server.host, 30) == 30

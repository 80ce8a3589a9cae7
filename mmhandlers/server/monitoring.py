"""Prometheus metrics, and one log line for each request. Neither holds anything that a client wrote."""

import logging
import time
from collections.abc import Callable, Mapping
from http import HTTPMethod

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

STATUS = "mmhandlers.status"
PROBES = ("/health", "/metrics")  # asked every few seconds, so logged only for debugging
SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class Metrics:
    def __init__(self, admitted: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "mmhandlers_requests", "Ended requests", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "mmhandlers_request_seconds",
            "Time to the last byte",
            ["route"],
            buckets=SECONDS,
            registry=registry,
        )
        self.tokens = Counter("mmhandlers_tokens", "Tokens of the /v1 routes", ["kind"], registry=registry)
        active = Gauge("mmhandlers_requests_active", "Requests that run or wait", registry=registry)
        active.set_function(admitted)

    def count_tokens(self, usage: Mapping[str, int]) -> None:
        for kind in ("prompt", "completion"):
            self.tokens.labels(kind).inc(usage.get(f"{kind}_tokens", 0))

    async def report(self, request: Request) -> Response:
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)


def report_status(scope: Scope, status: int) -> None:
    """Record how a request ended, where that is not the status that was sent."""
    scope[STATUS] = status


class Monitored:
    def __init__(self, app: ASGIApp, metrics: Metrics, paths: set[str]) -> None:
        self.app = app
        self.metrics = metrics
        self.paths = paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                scope.setdefault(STATUS, message["status"])
            await send(message)

        try:
            await self.app(scope, receive, noting)
        finally:
            seconds, status = time.perf_counter() - began, scope.get(STATUS, 500)
            route = scope["path"] if scope["path"] in self.paths else "other"
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(seconds)
            level = logging.DEBUG if route in PROBES else logging.INFO
            logger.log(level, "method=%s route=%s status=%d seconds=%.3f", method, route, status, seconds)

"""Close connections whose client has stopped reading, or never finishes its headers. Uvicorn keeps both."""

import time
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

SILENCE_SECONDS = 30
KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection, so that they close it first
LOOKS = 10  # in one silence


class WatchedConnection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._headers_follow: Any = self  # the request after which headers began to come
        self._state: tuple[Any, ...] = ()
        self._look()

    def data_received(self, data: bytes) -> None:
        if self._is_between_requests():
            self._headers_follow = self.cycle
        super().data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._next_look.cancel()
        self._state, self._headers_follow = (), None
        super().connection_lost(error)

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _look(self) -> None:
        unsent, is_between = self.transport.get_write_buffer_size(), self._is_between_requests()
        is_owing = bool(unsent) or (is_between and self._headers_follow is self.cycle)
        if (state := (self.cycle, unsent, is_between, is_owing)) != self._state:
            self._state, self._since = state, time.monotonic()
        silence = time.monotonic() - self._since
        self._next_look = self.loop.call_later(SILENCE_SECONDS / LOOKS, self._look)
        if (is_owing and silence > SILENCE_SECONDS) or (is_between and silence > KEEP_ALIVE_SECONDS):
            self.transport.abort()

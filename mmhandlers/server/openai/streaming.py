"""One answer as it is written, in pieces that join to the whole reply."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.responses import StreamingResponse

from mmhandlers.errors import InferenceError, detached
from mmhandlers.payload.request import Item
from mmhandlers.server.gate import Call
from mmhandlers.server.monitoring import report_status
from mmhandlers.server.openai.texts import text_of
from mmhandlers.server.refusals import openai_error, status_of
from mmhandlers.tasks.base import joining_for
from mmhandlers.tasks.progress import Joiner

PING_SECONDS = 15  # proxies close a connection that stays silent
Event = dict[str, Any] | None  # None is a ping


class Stream:
    """Gathers what is not yet sent, so a slow reader gets longer pieces and never holds up the engine."""

    def __init__(self, call: Call, item: dict[str, Any]) -> None:
        self._task = call.service.task
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._has_begun = False
        self._joiner: Joiner | None = None
        self._unread: list[tuple[int, str]] = []
        self.reply = call.run(call.answer, item, self._on_text)
        self.reply.add_done_callback(lambda _: self._changed.set())

    def _on_text(self, item: Item, index: int, piece: str) -> None:
        with suppress(RuntimeError):  # the loop has closed; that must not fail the engine's step
            self._loop.call_soon_threadsafe(self._note, item, index, piece)

    def _note(self, item: Item, index: int, piece: str) -> None:
        if not self._has_begun and (joining := joining_for(self._task, item)):
            self._joiner = Joiner(joining)
        self._has_begun = True
        self._unread.append((index, piece))
        self._changed.set()

    async def begun(self) -> None:
        """Wait for the model's first text, so that bad input still gets its status."""
        await self._changed.wait()
        if self.reply.done():
            self.reply.result()

    async def pieces(self) -> AsyncIterator[str]:
        """Yield text as it becomes certain, and an empty piece when nothing has for a while."""
        told, ping_at = list[str](), self._loop.time() + PING_SECONDS
        while not self.reply.done():
            with suppress(TimeoutError):
                async with asyncio.timeout_at(ping_at):
                    await self._changed.wait()
            self._changed.clear()
            piece = await self._certain()
            if piece or self._loop.time() >= ping_at:
                yield piece
                told.append(piece)
                ping_at = self._loop.time() + PING_SECONDS
        whole, sent = text_of(self.reply.result()), "".join(told)
        if not whole.startswith(sent):
            raise InferenceError("The end of the answer changed text that was already sent. Ask again.")
        if whole != sent:
            yield whole[len(sent) :]

    async def _certain(self) -> str:
        unread, self._unread = self._unread, []
        if not (self._joiner and unread):
            return ""
        if unread[-1][0] == self._joiner.index:
            return self._joiner.add(unread)
        return await asyncio.to_thread(self._joiner.add, unread)  # a whole page may take long to tidy


def event_response(call: Call, events: AsyncIterator[Event], closing: str = "") -> StreamingResponse:
    """Server-sent events. They are ASCII, since some clients split lines at U+2028 too."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield ": ping\n\n" if event is None else f"data: {json.dumps(event)}\n\n"
        except Exception as failure:
            error = detached(failure)
            report_status(call.request.scope, status_of(error))
            yield f"data: {json.dumps(openai_error(error))}\n\n"
        else:
            yield closing

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")

"""Gather rows into requests, and get each row its own reply or reason."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mmhandlers.cli.batch.rows import Row
from mmhandlers.cli.batch.source import Source, Unsupported
from mmhandlers.cli.client import Refused
from mmhandlers.errors import InferenceError, InputError
from mmhandlers.media.ahead import map_ahead

logger = logging.getLogger(__name__)

Reply = dict[str, Any]
Entry = tuple[Row, dict[str, Any] | InputError]

REQUEST_BYTES = 16_000_000  # a request closes once it is this large
PAUSES = (1, 2, 4, 8, 15, 30, 30, 30)  # seconds before each further try of a row whose back end failed
OWN_FAILURES = 3  # a row that fails so often while another is answered is at fault itself


class Answerer:
    """Sends rows to `handler`, which is an EndpointHandler or a Client."""

    def __init__(
        self, handler: Callable[[Any], Any], source: Source, batch_size: int, concurrency: int
    ) -> None:
        self.handler = handler
        self.source = source
        self.batch_size = batch_size
        self.concurrency = concurrency
        self._answered: dict[str, Any] | None = None  # an item that is known to be sound

    def answer(self, rows: Iterable[Row]) -> Iterator[list[tuple[Row, Reply]]]:
        """Yield rows with their replies, a request's worth at a time and in order."""
        return map_ahead(self._answer, self._batches(rows), self.concurrency)

    def _batches(self, rows: Iterable[Row]) -> Iterator[list[Entry]]:
        batch: list[Entry] = []
        size = 0
        for row in rows:
            try:
                item = self.source.item(row)
                size += len(json.dumps(item))
                batch.append((row, item))
            except InputError as error:
                batch.append((row, error))
            if len(batch) >= self.batch_size or size >= REQUEST_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _answer(self, batch: list[Entry]) -> list[tuple[Row, Reply]]:
        items = [item for _, item in batch if isinstance(item, dict)]
        replies = map(self._or_its_sound, items, self._replies(items) if items else ())
        return [(row, next(replies) if isinstance(item, dict) else _failure(item)) for row, item in batch]

    def _or_its_sound(self, item: dict[str, Any], reply: Reply) -> Reply:
        """Offer a video file as a recording to a task that cannot watch it. A table says which it means."""
        if self.source.table or not reply.get("unsupported") or "video" not in item or "audio" in item:
            return reply
        (heard,) = self._replies([{"audio" if name == "video" else name: item[name] for name in item}])
        return reply if heard.get("unsupported") else heard

    def _replies(self, items: list[dict[str, Any]]) -> list[Reply]:
        try:
            replies = self._send(items)
        except (Refused, InputError) as error:
            if len(items) > 1:
                return self._replies(items[: len(items) // 2]) + self._replies(items[len(items) // 2 :])
            self._send([{}])  # a sound endpoint reports this item in its reply; any other ends the run
            return [{"error": str(error)}]
        if len(items) == 1:
            return [self._insist(items[0], replies[0])]
        # Limits on time, pages and bytes are a whole request's, so a row may have failed for its neighbours.
        return [
            self._replies([item])[0] if "error" in reply and not reply.get("unsupported") else reply
            for item, reply in zip(items, replies, strict=True)
        ]

    def _insist(self, item: dict[str, Any], reply: Reply) -> Reply:
        """Try again while the fault may be the back end's. If it stays down, end the run and fail no row."""
        own_failures = 0
        for pause in PAUSES:
            if not ("error" in reply and reply.get("retry")):
                return reply
            own_failures += bool(self._answered and "error" not in self._send([self._answered])[0])
            if own_failures == OWN_FAILURES:
                return {name: value for name, value in reply.items() if name != "retry"}
            if pause == PAUSES[0]:
                logger.info("%s Still trying.", reply["error"])
            time.sleep(pause)
            (reply,) = self._send([item])
        if "error" in reply and reply.get("retry"):
            raise InferenceError(f"{reply['error']} No row was marked as failed: run this again to go on.")
        return reply

    def _send(self, items: list[dict[str, Any]]) -> list[Reply]:
        replies = self.handler({"inputs": items})
        if isinstance(replies, list) and all(isinstance(reply, dict) for reply in replies):
            if len(replies) == len(items):
                replies = [_failed_if_partial(reply) for reply in replies]
                sound = (item for item, reply in zip(items, replies, strict=True) if "error" not in reply)
                self._answered = next(sound, self._answered)
                return replies
            if len(replies) == 1 and "error" in replies[0]:  # how ocr refuses a whole request
                raise Refused(replies[0]["error"])
        raise InferenceError(
            "The endpoint did not give one object for each row. Check that it runs mmhandlers."
        )


def _failure(error: InputError) -> Reply:
    return {"error": str(error)} | ({"unsupported": True} if isinstance(error, Unsupported) else {})


def _failed_if_partial(reply: Reply) -> Reply:
    """Mark a document that lacks pages as failed. It keeps those that it has."""
    if late := reply.get("remaining_pages"):
        return reply | {"error": f"Time ran out before the pages {late}. Raise MMHANDLERS_REQUEST_TIMEOUT."}
    pages = reply.get("pages")
    for page in pages if isinstance(pages, list) else ():
        if isinstance(page, dict) and "error" in page:
            failure = {"error": f"Page {page.get('page')} could not be read. {page['error']}"}
            return reply | failure | ({"retry": True} if page.get("retry") else {})
    return reply

"""Any task as Ray Serve replicas. docs/scaling.md says how to run it."""

import asyncio
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import mmhandlers


@serve.deployment(num_replicas=2, max_ongoing_requests=16, max_queued_requests=64)
class Replica:
    def __init__(self, model: str = "", **settings: Any) -> None:
        self.handler = mmhandlers.EndpointHandler(model, **settings)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            body = await request.json()
        except (ValueError, RecursionError):
            return JSONResponse({"error": "The body is not valid JSON."}, 400)
        try:
            # A thread for each request, so that they share the replica's batches.
            return JSONResponse(await asyncio.to_thread(self.handler, body))
        except mmhandlers.BusyError as error:
            return JSONResponse({"error": str(error)}, 503)
        except mmhandlers.MMHandlersError as error:
            return JSONResponse(
                {"error": str(error)}, 400 if isinstance(error, mmhandlers.InputError) else 500
            )


def app(arguments: dict[str, Any]) -> serve.Application:
    """`model` is a folder or a Hub name. The other arguments are settings."""
    return Replica.bind(**arguments)

"""Which route leads where."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mmhandlers.server import host, like_host, ocr
from mmhandlers.server.gate import Gate, Guarded
from mmhandlers.server.monitoring import Monitored
from mmhandlers.server.openai import chat, transcriptions, vectors
from mmhandlers.server.playground import playground
from mmhandlers.server.refusals import Refusal, error_response


def build_app(gate: Gate) -> ASGIApp:
    async def health(request: Request) -> Response:
        gate.ready_service()
        return PlainTextResponse("Ok")

    async def models(request: Request) -> Response:
        service = gate.ready_service()
        gate.check_key(request)
        model = {"id": gate.model_name, "object": "model", "created": gate.opened, "owned_by": "mmhandlers"}
        facts = {"task": service.task.name, "model_kind": service.task.model_kind}
        return JSONResponse({"object": "list", "data": [model | facts]})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            offered = ", ".join(f"{min((each.methods or set()) - {'HEAD'})} {each.path}" for each in routes)
            error = Refusal(error.status_code, f"{error.detail}. The routes are {offered}.", error.headers)
        return error_response(request, error)

    predict = like_host.predict if gate.like_host else host.predict
    running = {"/": predict, "/predict": predict}
    routes = [
        Route("/", health if gate.like_host else playground),
        Route("/health", health),
        Route("/metrics", gate.metrics.report),
    ]
    if not gate.like_host:
        routes.append(Route("/v1/models", models))
        running |= {
            "/v1/chat/completions": chat.complete,
            "/v1/embeddings": vectors.embed,
            "/v1/rerank": vectors.rerank,
            "/v1/ocr": ocr.read_document,
            "/v1/audio/transcriptions": transcriptions.transcribe,
            "/v1/audio/translations": transcriptions.translate,
        }
    routes += [Route(path, Guarded(gate, answer), methods=["POST"]) for path, answer in running.items()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: refuse, Refusal: refuse})
    return Monitored(app, gate.metrics, {route.path for route in routes})

"""--like-host: what huggingface-inference-toolkit 0.5.6 does to a request before the handler sees it."""

import io
from typing import Any

from PIL import Image
from starlette.responses import Response

from mmhandlers.errors import InputError, own_error
from mmhandlers.media.budget import Budget
from mmhandlers.media.failures import damaged, failing_as
from mmhandlers.media.sniff import image_format
from mmhandlers.server.bodies import parse_json
from mmhandlers.server.gate import Call
from mmhandlers.server.refusals import Refusal

# The host compares these letter for letter.
JSON_TYPES = ("application/json", "application/json; charset=UTF-8")
IMAGE_TYPES = tuple(
    f"image/{name}" for name in ("png", "jpeg", "jpg", "tiff", "bmp", "gif", "webp", "x-image")
)
AUDIO_TYPES = (
    *("audio/x-flac", "audio/flac", "audio/mpeg", "audio/x-mpeg-3", "audio/wave", "audio/wav", "audio/x-wav"),
    *("audio/ogg", "audio/x-audio", "audio/webm", "audio/webm;codecs=opus", "audio/m4a", "audio/x-m4a"),
    *("audio/AMR", "audio/amr", "audio/AMR-WB", "audio/AMR-WB+"),
)


async def predict(call: Call) -> Response:
    try:
        return await call.run(_predict, call)
    except Exception as error:
        raise Refusal(400, str(own_error(error))) from None  # the host has no other status


def _predict(call: Call) -> Response:
    budget = Budget(call.service.settings)  # not the call's: the host works on for a client that has left
    body = _read(call.request.headers.get("content-type"), call.body.data, budget)
    if not isinstance(body, dict | list | str) or not ("inputs" in body or "instances" in body):
        raise InputError("The host refuses a body without 'inputs'. Beside 'messages', add \"inputs\": \"\".")
    if call.request.headers.get("accept", "*/*") not in ("*/*", *JSON_TYPES):
        raise InputError("The host refuses this Accept header. Send application/json or */* alone, or none.")
    if call.request.query_params and "parameters" not in body:
        if not isinstance(body, dict):
            raise InputError("The host takes a query string only with a body that is an object.")
        body["parameters"] = {name: _typed(text) for name, text in call.request.query_params.items()}
    return call.respond(body, budget)


def _read(content_type: str | None, data: bytes, budget: Budget) -> Any:
    if content_type in JSON_TYPES:
        return parse_json(data)
    if content_type in IMAGE_TYPES:
        return {"inputs": _decoded(data, budget)}
    if content_type in AUDIO_TYPES:
        return {"inputs": data}
    raise InputError(
        "The host refuses this Content-Type. Send the file as base64 in JSON, or use exactly one of: "
        f"{', '.join((*JSON_TYPES, *IMAGE_TYPES, *AUDIO_TYPES))}."
    )


def _decoded(data: bytes, budget: Budget) -> Image.Image:
    """The host's own decoding, which keeps only the first page and turns transparency black."""
    name = image_format(data)
    if name is None:
        raise InputError("The host cannot decode this body as an image. Send it as base64 in JSON.")
    with failing_as(damaged("image")):
        image = Image.open(io.BytesIO(data), formats=["PPM" if name == "PNM" else name])
        budget.check_picture(*image.size)
        return image.convert("RGB")


def _typed(text: str) -> str | int | bool:
    return int(text) if text.isnumeric() else {"true": True, "false": False}.get(text, text)

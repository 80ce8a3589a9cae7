"""POST /v1/audio/transcriptions."""

import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse, PlainTextResponse, Response

from mmhandlers.errors import InputError
from mmhandlers.server.gate import Call
from mmhandlers.server.openai.streaming import Event, Stream, event_response
from mmhandlers.server.openai.texts import text_of
from mmhandlers.server.parameters import honoured, require_kind, warnings_of

LISTENING = ("start", "end", "track", "channel")  # ours, for what OpenAI has no word
KNOWN = ("file", "language", "prompt", "response_format", "stream", "temperature", *LISTENING)
NEUTRAL = {"chunking_strategy": ("auto",)}
UPLOAD_FIELD = "messages[0].content[0]"
INSTRUCTION = "Transcribe this audio."  # for a model that can do other things too


async def transcribe(call: Call) -> Response:
    require_kind(call, call.service.task.model_kind == "audio")
    fields = _fields(call)
    shape, streams = fields.get("response_format", "json"), fields.get("stream", "false").lower()
    if shape not in ("json", "text"):
        raise InputError("should be json or text; the others need word timings.", field="response_format")
    if streams not in ("true", "false"):
        raise InputError("should be true or false.", field="stream")
    item = _item(fields, call.service.task.model.only_transcribes)
    try:
        return await _respond(call, item, shape, streams == "true")
    except InputError as error:  # the caller sent no messages
        error.args = (str(error).replace(UPLOAD_FIELD, "file"),)
        error.field = error.field and error.field.replace(UPLOAD_FIELD, "file")
        raise


async def _respond(call: Call, item: dict[str, Any], shape: str, streams: bool) -> Response:
    if streams:
        stream = Stream(call, item)
        await stream.begun()
        return event_response(call, _events(stream))
    reply = await call.run(call.answer, item)
    if shape == "json":
        return JSONResponse(_transcript(reply))
    warnings = " ".join(reply.get("warnings", ()))
    headers = {"Warning": f"199 - {json.dumps(warnings)}"} if warnings else None
    return PlainTextResponse(text_of(reply), headers=headers)


def _fields(call: Call) -> dict[str, Any]:
    form = call.body.form or {}
    for name, values in form.items():
        if name in KNOWN and (len(values) > 1 or isinstance(values[0], bytes) != (name == "file")):
            raise InputError(f"send one {'upload' if name == 'file' else 'text'}.", field=name)
    fields = honoured({name: values[0] or None for name, values in form.items()}, KNOWN, NEUTRAL)
    if "file" not in fields:
        raise InputError("send a recording in a multipart form, as in curl -F file=@memo.m4a.", field="file")
    return fields


def _item(fields: dict[str, Any], only_transcribes: bool) -> dict[str, Any]:
    content: list[dict[str, Any]] = [{"type": "audio", "audio": fields["file"]}]
    if not only_transcribes:
        content.append({"type": "text", "text": fields.get("prompt", INSTRUCTION)})
    elif "prompt" in fields:
        raise InputError("Whisper is given no text here, so leave it out.", field="prompt")
    return {
        "messages": [{"role": "user", "content": content}],
        **{name: fields.get(name) for name in ("language", *LISTENING)},
        "temperature": fields.get("temperature", 0),
        "segments": True,  # each window gets its own token limit, so a long recording is not cut short
    }


async def _events(stream: Stream) -> AsyncIterator[Event]:
    async for piece in stream.pieces():
        yield {"type": "transcript.text.delta", "delta": piece} if piece else None
    yield {"type": "transcript.text.done", **_transcript(stream.reply.result())}


def _transcript(reply: dict[str, Any]) -> dict[str, Any]:
    read, written = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
    usage = {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return {"text": text_of(reply), "usage": usage} | warnings_of(reply)

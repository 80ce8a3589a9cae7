"""The text of a task's reply."""

import json
from collections.abc import Mapping
from typing import Any

from mmhandlers.errors import InferenceError

DETAILS = ("finish_reason", "usage", "given", "timings", "model_fingerprint", "warnings")


def text_of(reply: Mapping[str, Any]) -> str:
    """Find a reply's text. A task of your own may have none; its whole reply is then the text, as JSON."""
    output = reply.get("output")
    only = output[0] if isinstance(output, list) and len(output) == 1 else None
    for text in (reply.get("generated_text"), reply.get("answer"), only):
        if isinstance(text, str):
            return text
    try:
        return json.dumps({key: reply[key] for key in reply if key not in DETAILS}, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InferenceError(f"The task's reply should hold only plain Python types: {error}.") from None

"""Read a request body into items."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal

from PIL import Image
from typing_extensions import TypeVar

from mmhandlers.errors import InputError
from mmhandlers.media.parts import Kind, Message, Messages, Part, Text
from mmhandlers.payload.limits import Totals, check_body, check_item_count, check_output_tokens
from mmhandlers.payload.messages import is_absent, is_conversation, read_messages, read_reference, read_text
from mmhandlers.payload.options import Options, validate
from mmhandlers.payload.unknown import report_unknown
from mmhandlers.settings import Settings

# Names for one field. Media come first, in the order in which a short form's prompt holds them.
CONTENT: dict[str, tuple[str, ...]] = {
    "video": ("video", "video_base64", "video_url"),
    "image": ("image", "image_base64", "image_url"),
    "audio": ("audio", "audio_base64", "audio_url"),
    "text": ("text", "prompt", "question"),
}
MEDIA: tuple[Kind, ...] = ("video", "image", "audio")
CONTENT_KEYS = {key for keys in CONTENT.values() for key in keys}
TOKEN_LIMIT_KEYS = ("max_new_tokens", "max_tokens", "max_completion_tokens")
KNOWN_KEYS = {*CONTENT_KEYS, *TOKEN_LIMIT_KEYS, "inputs", "parameters", "messages"}

OptionsT = TypeVar("OptionsT", bound=Options, default=Any, covariant=True)
Layer = Mapping[str, Any]


@dataclass(frozen=True)
class Dialect:
    """How a task reads what the wire leaves open."""

    bare: Literal["text", "image", "audio"] = "image"  # what `inputs` is when it is a lone string
    preferred: tuple[str, ...] = ()  # keys that win over their other names
    bare_needs_text: bool = False  # a lone string without a prompt is a dummy, not media


@dataclass(frozen=True)
class Item(Generic[OptionsT]):
    """One thing to answer. A short form such as {"image", "prompt"} is a conversation of one turn."""

    messages: Messages
    options: OptionsT
    text: str | None = None  # the text, prompt or question field; it is also in `messages`
    # How it was sent: as messages, as named fields, as a lone value, or that with a top-level question.
    form: Literal["messages", "fields", "bare", "bare_question"] = "fields"
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    items: tuple[Item | InputError, ...]
    is_batch: bool = False
    all_strings: bool = False  # `inputs` was a string, or a list of nothing else

    @property
    def wants_details(self) -> bool:
        return any(isinstance(item, Item) and item.options.details for item in self.items)


def read_request(body: Any, dialect: Dialect, options: type[Options], settings: Settings) -> Request:
    """Never raises: a fault in the whole body becomes its only item."""
    try:
        check_body(body, settings)
        inputs, shared = _split(body)
        is_batch = isinstance(inputs, list) and not is_conversation(inputs)
        values = inputs if is_batch else [inputs]
        check_item_count(len(values), "inputs", settings)
    except InputError as error:
        return Request((error,))
    items: list[Item | InputError] = []
    totals = Totals(settings)
    for value in values:
        try:
            item = _read_item(value, shared, dialect, options, settings)
            check_output_tokens(item.options, settings)
            totals.add(item.messages, item.options)
            items.append(item)
        except InputError as error:
            items.append(error)
    return Request(tuple(items), is_batch, all(isinstance(value, str) for value in values))


def _split(body: Any) -> tuple[Any, list[Layer]]:
    """What there is to answer, and the places that every item also takes its fields from."""
    if not isinstance(body, dict):
        return body, []
    inputs, shared = body.get("inputs"), _layers(body)[::-1]
    if body.get("messages") is None:
        return inputs, shared
    # The stock host demands `inputs`, so clients that send top-level messages fill it with anything.
    kept = inputs if isinstance(inputs, dict) else {}
    return {
        **{key: kept[key] for key in kept if key not in CONTENT_KEYS},
        "messages": body["messages"],
    }, shared


def _layers(fields: Layer) -> list[Layer]:
    parameters = fields.get("parameters")
    if parameters is not None and not isinstance(parameters, dict):
        raise InputError("Invalid parameters: should be an object of options.")
    return [fields, parameters or {}]


def _read_item(
    value: Any, shared: list[Layer], dialect: Dialect, options_type: type[Options], settings: Settings
) -> Item:
    if is_conversation(value):
        value = {"messages": value}
    is_bare = not isinstance(value, dict) and not is_absent(value)
    layers = [*_layers(value), *shared] if isinstance(value, dict) else shared
    report_unknown({key for layer in layers for key in layer}, KNOWN_KEYS | set(options_type.model_fields))
    options = validate(options_type, {"max_pixels": settings.max_pixels} | _merge(layers))
    found, warnings = _find_content(layers, dialect)
    if is_bare:
        found[_bare_field(value, dialect, "text" in found)] = ("inputs", value)
    parts = _read_parts(found, options)
    text = next((part.text for part in parts if isinstance(part, Text)), None)
    item = Item((Message("user", parts),), options, text, warnings=warnings)
    conversation = next((layer["messages"] for layer in layers if layer.get("messages") is not None), None)
    if conversation is not None:
        return replace(item, messages=_join(read_messages(conversation, options), parts), form="messages")
    if is_bare:
        asked = bool(shared) and shared[-1].get("question") is not None
        return replace(item, form="bare_question" if asked else "bare")
    return item


def _merge(layers: list[Layer]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in reversed(layers):
        present = {key: value for key, value in layer.items() if value is not None}
        for key in reversed(TOKEN_LIMIT_KEYS):
            if key in present:
                merged["max_new_tokens"] = present.pop(key)
        merged.update(present)
    return merged


def _find_content(
    layers: list[Layer], dialect: Dialect
) -> tuple[dict[str, tuple[str, Any]], tuple[str, ...]]:
    """For each content field, the key that supplies it and its value."""
    found, warnings = {}, []
    for name, keys in CONTENT.items():
        ranked = sorted(keys, key=lambda key: key not in dialect.preferred)
        for layer in layers:
            given = [key for key in ranked if not _is_missing(name, layer.get(key))]
            if given:
                found[name] = (given[0], layer[given[0]])
                warnings += [
                    f"'{key}' was not used: '{given[0]}' is the same field, and wins."
                    for key in given[1:]
                    if not (isinstance(layer[key], str) and layer[key] == str(layer[given[0]]))
                ]
                break
    return found, tuple(warnings)


def _is_missing(name: str, value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value) if name == "text" else is_absent(value)


def _bare_field(value: Any, dialect: Dialect, has_text: bool) -> str:
    if isinstance(value, Image.Image):
        return "image"
    if isinstance(value, bytes | bytearray | memoryview):
        return "audio" if dialect.bare == "audio" else "image"
    if not isinstance(value, str):
        raise InputError("Invalid inputs: an item should be an object or a string.")
    if dialect.bare_needs_text and not has_text:
        raise InputError(
            "Send 'messages', or 'image' and 'prompt'. A lone string needs a 'question' beside it."
        )
    return dialect.bare


def _read_parts(found: dict[str, tuple[str, Any]], options: Options) -> tuple[Part, ...]:
    parts: list[Part] = []
    for kind in MEDIA:
        if kind not in found:
            continue
        key, value = found[kind]
        if kind == "image" and isinstance(value, list):
            parts += [read_reference(kind, each, f"{key}[{i}]", options) for i, each in enumerate(value)]
        else:
            parts.append(read_reference(kind, value, key, options))
    if "text" in found:
        key, value = found["text"]
        parts.append(read_text(value, key))
    return tuple(parts)


def _join(messages: Messages, extra: tuple[Part, ...]) -> Messages:
    """Fields sent beside `messages` belong to the last user turn: media before it, text after."""
    if not extra:
        return messages
    *earlier, last = messages
    if last.role != "user":
        return (*messages, Message("user", extra))
    media = [part for part in extra if not isinstance(part, Text)]
    texts = [Text(f"\n{part.text}") for part in extra if isinstance(part, Text)]
    return (*earlier, Message("user", (*media, *last.parts, *texts)))

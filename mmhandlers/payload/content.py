"""Read the short form's content fields: text, image, audio and video, under any of their names."""

from collections.abc import Mapping
from typing import Any

from mmhandlers.media.parts import Kind, Part
from mmhandlers.payload.messages import is_absent, is_same, read_reference, read_text
from mmhandlers.payload.options import Options

# Names for one field. Media come first, in the order in which a short form's prompt holds them.
CONTENT: dict[str, tuple[str, ...]] = {
    "video": ("video", "video_base64", "video_url"),
    "image": ("image", "image_base64", "image_url"),
    "audio": ("audio", "audio_base64", "audio_url"),
    "text": ("text", "prompt", "question"),
}
MEDIA: tuple[Kind, ...] = ("video", "image", "audio")
CONTENT_KEYS = {key for keys in CONTENT.values() for key in keys}

Layer = Mapping[str, Any]  # one of the places where a field may stand
Found = dict[str, tuple[str, Any]]


def find_content(layers: list[Layer], preferred: tuple[str, ...]) -> tuple[Found, tuple[str, ...]]:
    """For each content field, the key that supplies it and its value."""
    found, warnings = {}, []
    for name, keys in CONTENT.items():
        ranked = sorted(keys, key=lambda key: key not in preferred)
        for layer in layers:
            given = [key for key in ranked if not _is_missing(name, layer.get(key))]
            if given:
                found[name] = (given[0], layer[given[0]])
                warnings += [
                    f"'{key}' was not used: '{given[0]}' is the same field, and wins."
                    for key in given[1:]
                    if not is_same(layer[key], layer[given[0]])
                ]
                break
    return found, tuple(warnings)


def _is_missing(name: str, value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value) if name == "text" else is_absent(value)


def read_parts(found: Found, options: Options, where: str = "") -> tuple[Part, ...]:
    parts: list[Part] = []
    for kind in MEDIA:
        if kind not in found:
            continue
        key, value = found[kind]
        if kind == "image" and isinstance(value, list):
            parts += [
                read_reference(kind, each, f"{where}{key}[{i}]", options) for i, each in enumerate(value)
            ]
        else:
            parts.append(read_reference(kind, value, where + key, options))
    if "text" in found:
        key, value = found["text"]
        parts.append(read_text(value, where + key))
    return tuple(parts)

"""Save a reply's text as a Markdown file, with its figures beside it."""

import base64
import hashlib
import re
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mmhandlers.cli.writing import replacing
from mmhandlers.errors import InputError
from mmhandlers.payload.content import CONTENT

FIGURE = "<!-- image -->"
UNSAFE = re.compile(r'[\x00-\x1f\\:*?"<>|%\ud800-\udfff]|^\.')
LONGEST_NAME = 200  # bytes


def asking_for_figures(item: dict[str, Any]) -> dict[str, Any]:
    """Add the option `figures`, unless the item asks for something other than a transcription."""
    parameters = item.get("parameters")
    given = {name for layer in (item, parameters) if isinstance(layer, dict) for name in layer if layer[name]}
    others = {*CONTENT["text"], "messages", "schema", "response_format", "figures"}
    return item if given & others else {"figures": True} | item


def path_for(folder: Path, name: object) -> Path:
    """Give each name its own file inside the folder. The suffix stays, to tell a.pdf from a.png."""
    parts = []
    for part in str(name).split("/"):
        safe = UNSAFE.sub(
            lambda found: quote(found[0], safe="", errors="surrogatepass").replace(".", "%2E"), part
        )
        if len(safe.encode()) > LONGEST_NAME:
            safe = f"{safe[:40]}-{hashlib.sha256(safe.encode()).hexdigest()[:12]}"
        parts.append(safe or "%")
    return folder.joinpath(*parts[:-1], f"{parts[-1]}.md")


def remove(path: Path) -> None:
    """Delete what `save` wrote there."""
    path.unlink(missing_ok=True)
    figures = (path.with_name(f"{path.stem}-{number}.jpg") for number in count(1))
    for figure in takewhile(Path.is_file, figures):
        figure.unlink()


def save(reply: dict[str, Any], path: Path) -> None:
    """Write the files. In the reply, each figure's path then stands in place of its data."""
    if "error" in reply:
        return
    text = reply.get("generated_text")
    if not isinstance(text, str):
        raise InputError("--markdown needs a task that writes text, such as ocr. Leave it out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = (block for page in reply.get("pages", ()) for block in page.get("blocks", ()))
    links = []
    for number, block in enumerate((each for each in blocks if each["type"] == "figure"), start=1):
        figure = path.with_name(f"{path.stem}-{number}.jpg")
        if block.get("image", "").startswith("data:"):
            with replacing(figure) as file:
                file.write(base64.b64decode(block["image"].partition(",")[2]))
            block["image"] = str(figure)
        links.append(f"![Figure {number}]({quote(figure.name)})" if figure.is_file() else FIGURE)
    remaining = iter(links)
    with replacing(path) as file:
        file.write(re.sub(FIGURE, lambda _: next(remaining, FIGURE), text).encode(errors="replace") + b"\n")

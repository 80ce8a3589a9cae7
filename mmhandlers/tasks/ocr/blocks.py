"""A page as a list of blocks, and how a model's answer is cut into them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from mmhandlers.media.boxes import Box
from mmhandlers.processing.reading import Reader, doctags_to_markdown

FIGURE = "<!-- image -->"
DOCTAGS_GRID = 500
DOCTAGS_TYPES = {
    "title": "title",
    **{f"section_header_level_{level}": "heading" for level in range(1, 7)},
    **dict.fromkeys(
        ("text", "inline", "checkbox_selected", "checkbox_unselected", "key_value_region"), "text"
    ),
    **dict.fromkeys(("ordered_list", "unordered_list"), "list"),
    **dict.fromkeys(("otsl", "document_index"), "table"),
    **dict.fromkeys(("picture", "chart"), "figure"),
    **{name: name for name in ("formula", "code", "caption", "footnote")},
    "page_header": "header",
    "page_footer": "footer",
}
ELEMENT = re.compile(rf"<({'|'.join(DOCTAGS_TYPES)})>.*?(?:</\1>|\Z)", re.DOTALL)
CAPTION = re.compile(r"<caption>[^<]*(?:<loc_\d+>[^<]*)*</caption>")
LOCATIONS = re.compile(r"<loc_(\d{1,3})>" * 4)
MARKDOWN_BLOCK = re.compile(
    r"(?P<code>^```.*?(?:^```|\Z))|(?P<formula>^\$\$.*?(?:\$\$|\Z))"
    r"|(?P<table><table\b.*?(?:</table>|\Z)|(?:^\|[^\n]*\n?){2,})"
    r"|(?P<title>^# [^\n]*)|(?P<heading>^#{2,6} [^\n]*)"
    r"|(?P<text>\S.*?(?=\n[ \t]*\n|\n(?:```|\$\$|#{1,6} |\|[^\n]*\n\|)|<table\b|\Z))",
    re.DOTALL | re.MULTILINE,
)
AMOUNT = re.compile(r"-?\d[\d.,]*[.,]\d\d\b")
HTML_CAPTION = re.compile(r"<caption\b[^<>]*>([^<]*)</caption>")
BULLET = re.compile(r"^[ \t]*[•·▪●◦‣■\uf0b7][ \t]*", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    type: str
    text: str  # Markdown
    box: Box | None = None  # in pixels of the upright page
    source: Literal["model", "text_layer"] = "model"


def text_of(blocks: Iterable[Block]) -> str:
    return "\n\n".join(block.text for block in blocks if block.text)


def blocks_in(answer: str, reader: Reader, shown: Box) -> list[Block]:
    """Cut up an answer about the part `shown` of a page. Only DocTags tell where each block stands."""
    if reader.writes_doctags:
        return list(_from_doctags(answer, shown))
    text = reader.to_markdown(answer)[0] if reader.to_markdown else answer
    blocks = []
    for found in MARKDOWN_BLOCK.finditer(text):
        captions = HTML_CAPTION.findall(found[0]) if found["table"] else []
        blocks += [Block("caption", caption) for caption in captions]
        own = HTML_CAPTION.sub("", found[0]) if captions else found[0]
        blocks.append(Block(found.lastgroup or "text", own.rstrip()))
    return blocks


def _from_doctags(answer: str, shown: Box) -> Iterator[Block]:
    end = 0
    for found in ELEMENT.finditer(answer):
        yield from _stray(answer[end : found.start()], shown)
        end, element = found.end(), found[0]
        if found[1] != "caption":
            for caption in CAPTION.findall(element):
                yield Block("caption", doctags_to_markdown(caption)[0], _box(caption, shown))
            element = CAPTION.sub("", element)
        kind = DOCTAGS_TYPES[found[1]]
        text = doctags_to_markdown(element)[0]
        if text or kind in ("table", "formula"):
            yield Block(kind, text, _box(element, shown))
    yield from _stray(answer[end:], shown)


def _stray(tags: str, shown: Box) -> Iterator[Block]:
    """Keep text that stands outside the known tags."""
    if re.search(r"\w", re.sub(r"<[^<>]*>", "", tags)):
        yield Block("text", doctags_to_markdown(tags)[0], _box(tags, shown))


def _box(element: str, shown: Box) -> Box | None:
    boxes = [Box(*map(int, found)) for found in LOCATIONS.findall(element)]
    if not boxes or not Box.around(boxes).area:
        return None
    box = Box.around(boxes).scaled(shown.width / DOCTAGS_GRID, shown.height / DOCTAGS_GRID)
    return box.moved(shown.left, shown.top)

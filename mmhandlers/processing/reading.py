"""How each OCR model is asked to read, and how its answer becomes Markdown."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mmhandlers.errors import LimitError

DOCTAGS_OPENING = "<doctag>"
LOCATION = re.compile(r"<loc_\d+>")
TAG = re.compile(r"</?[a-z][a-z0-9_]*>|<_[\w#+]+_>")
OTSL_TAG = re.compile(r"<([felux]cel|nl)>")
DEEPEST_OUTLINE = 8  # a schema may refer to itself
LONGEST_TOKEN = 16  # characters, on average
TOO_LARGE = (
    "written out in full, it does not fit the model's context. Send a smaller one, or a 'prompt' beside it."
)


@dataclass(frozen=True)
class Reader:
    """The prompts that a model was trained on."""

    text: str = "Transcribe all the text in this image."
    table: str = "Transcribe the table in this image as a Markdown table."
    formula: str = "Write the formula in this image in LaTeX."
    extract: str = "Fill in this JSON with the information in the image:"
    # For answers in other markup. Also gives whether the Markdown holds all of the answer.
    to_markdown: Callable[[str], tuple[str, bool]] | None = None
    writes_doctags: bool = False

    def extraction_prompt(self, schema: Mapping[str, Any], most_tokens: int = 32_768) -> str:
        outline = _Outliner(schema, most_tokens).outline(schema, DEEPEST_OUTLINE, frozenset())
        return f"{self.extract}\n{json.dumps(outline, ensure_ascii=False, indent=4)}"


def location_ids(tokenizer: Any) -> frozenset[int]:
    return frozenset(
        index for token, index in tokenizer.get_added_vocab().items() if LOCATION.fullmatch(token)
    )


class _Outliner:
    """Writes a schema's shape, with empty strings for values: what GLM-OCR was trained to fill."""

    def __init__(self, root: Mapping[str, Any], most_tokens: int) -> None:
        self.root, self.room = root, most_tokens

    def outline(self, schema: Any, depth: int, entered: frozenset[tuple[str, str]]) -> Any:
        if not isinstance(schema, Mapping) or depth == 0:
            return ""
        if isinstance(reference := schema.get("$ref"), str):
            group, _, name = reference.removeprefix("#/").partition("/")
            definitions = self.root.get(group)
            if not isinstance(definitions, Mapping) or (group, name) in entered:
                return ""
            return self.outline(definitions.get(name), depth - 1, entered | {(group, name)})
        if isinstance(options := schema.get("anyOf"), list) and options:
            return self.outline(options[0], depth, entered)
        if isinstance(properties := schema.get("properties"), Mapping):
            # Shared definitions multiply: 10 KB of them can hold 40 million fields.
            self.room -= sum(1 + len(str(name)) // LONGEST_TOKEN for name in properties)
            if self.room < 0:
                raise LimitError(TOO_LARGE, field="schema")
            return {name: self.outline(inner, depth - 1, entered) for name, inner in properties.items()}
        return [self.outline(schema["items"], depth - 1, entered)] if "items" in schema else ""


def doctags_to_markdown(doctags: str) -> tuple[str, bool]:
    """The page as Markdown, and whether that holds all that the tags do."""
    from docling_core.types.doc import ContentLayer, DoclingDocument, DocTagsDocument  # an extra

    plain = TAG.sub(" ", doctags)
    try:
        document = DoclingDocument.load_from_doctags(
            DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
        )
        markdown = document.export_to_markdown(
            included_content_layers=set(ContentLayer), escape_underscores=False, compact_tables=True
        )
    except Exception:  # a model can write a table that is not one
        return " ".join(plain.split()), False
    # The library passes over text that stands outside the tags it knows, as an answer to a question does.
    words = set(re.findall(r"[^\W_]+", markdown))
    if not words:
        return " ".join(plain.split()) or markdown, True
    return markdown, words.issuperset(re.findall(r"[^\W_]+", plain))


def otsl_to_markdown(text: str) -> tuple[str, bool]:
    """A table of bare OTSL cells as Markdown, which holds all its text. A merged cell's text is repeated."""
    before, *rest = OTSL_TAG.split(text)
    rows: list[list[str]] = [[]]
    for tag, content in zip(rest[::2], rest[1::2], strict=True):
        cell = content.strip().replace("|", r"\|").replace("\n", "<br>")
        if tag == "nl":
            rows.append([cell] if cell else [])
            continue
        row, above = rows[-1], rows[-2] if len(rows) > 1 else []
        merged = row[-1:] if tag == "lcel" else above[len(row) :][:1] if tag in ("ucel", "xcel") else []
        row.append(cell or "".join(merged))
    if not (width := max(map(len, rows))):
        return text, True
    header, *body = (row + [""] * (width - len(row)) for row in rows if row)
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["-"] * width, *body))
    return f"{before.strip()}\n\n{table}".lstrip(), True


DOCTAGS = Reader(
    "Convert this page to docling.",
    "Convert table to OTSL.",
    "Convert formula to LaTeX.",
    to_markdown=doctags_to_markdown,
    writes_doctags=True,
)

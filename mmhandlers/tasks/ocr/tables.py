"""A table in Markdown or HTML as a grid of cells, and tables that go on over a page's end."""

import re
from dataclasses import dataclass, replace
from itertools import takewhile

from mmhandlers.tasks.ocr.blocks import AMOUNT, Block

HTML_ROW = re.compile(r"<tr\b[^<>]*>", re.IGNORECASE)
HTML_CELL = re.compile(
    r"<t[dh]\b([^<>]*)>(.*?)(?=</?t(?:[dhr]|able|head|body)\b|\Z)", re.IGNORECASE | re.DOTALL
)
RULE = re.compile(r"[\s|:]*-[\s|:-]*")
WIDEST_SPAN = 64
AROUND_THE_BODY = ("header", "footer")
# A whole line that only says so, perhaps after the table's name.
CONTINUED = re.compile(
    r"(?:[\W_]*|.{0,120}\(|[\W_]*\w+ [\d.]+\W+)(?:cont(?:inued|'?d)?|fortsetzung|suite|续表?)[\W_]*",
    re.IGNORECASE,
)


@dataclass
class Table:
    rows: list[list[str]]  # all of one length; a merged cell's text stands in its first place
    is_html: bool = False

    @classmethod
    def read(cls, text: str) -> "Table":
        is_html = bool(HTML_ROW.search(text))
        rows = _html_rows(text) if is_html else _markdown_rows(text)
        width = max(map(len, rows), default=0)
        return cls([row + [""] * (width - len(row)) for row in rows], is_html)

    @property
    def width(self) -> int:
        return len(self.rows[0]) if self.rows else 0

    def written(self) -> str:
        if self.is_html:
            rows = ("".join(f"<td>{cell}</td>" for cell in row) for row in self.rows)
            return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        header, *body = ([cell.replace("|", r"\|") for cell in row] for row in self.rows)
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["-"] * self.width, *body))


def _markdown_rows(text: str) -> list[list[str]]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    kept = (line for number, line in enumerate(lines) if number != 1 or not RULE.fullmatch(line))
    split = (re.split(r"(?<!\\)\|", line.removeprefix("|").removesuffix("|")) for line in kept)
    return [[cell.strip().replace(r"\|", "|") for cell in row] for row in split]


def _html_rows(text: str) -> list[list[str]]:
    rows: list[list[str]] = []
    covered: set[tuple[int, int]] = set()
    for number, markup in enumerate(HTML_ROW.split(text)[1:]):
        row: list[str] = []
        rows.append(row)
        for attributes, content in HTML_CELL.findall(markup):
            while (number, len(row)) in covered:
                row.append("")
            across, down = (_span(name, attributes) for name in ("colspan", "rowspan"))
            covered |= {(number + y, len(row) + x) for y in range(1, down) for x in range(across)}
            row += [content.strip(), *[""] * (across - 1)]
    return rows


def _span(name: str, attributes: str) -> int:
    found = re.search(rf"{name}=[\"']?(\d{{1,4}})", attributes, re.IGNORECASE)
    return min(max(int(found[1]), 1), WIDEST_SPAN) if found else 1


def with_tables_joined(pages: list[list[Block]]) -> list[Block]:
    """List the blocks of consecutive pages, with each table that goes on moved up to its beginning."""
    joined: list[Block] = []
    last: int | None = None  # where a table stands that ended the page before
    for page in pages:
        body = [block for block in page if block.type not in AROUND_THE_BODY]
        is_announced = body[1:] and CONTINUED.fullmatch(body[0].text) and not AMOUNT.search(body[0].text)
        opening = body[: 2 if is_announced else 1]
        if last is not None and opening and (longer := _continued(joined[last], opening[-1])):
            joined[last] = longer
            page = [block for block in page if not any(block is each for each in opening)]
            body = body[len(opening) :]
        else:
            last = None
        joined += page
        if body:
            ending = next(n for n in reversed(range(len(joined))) if joined[n] is body[-1])
            last = ending if body[-1].type == "table" else None
    return joined


def _holds_data(row: list[str]) -> bool:
    return any(AMOUNT.search(cell) or re.fullmatch(r"\d{1,3}", cell) for cell in row)


def _continued(first: Block, second: Block) -> Block | None:
    upper, lower = Table.read(first.text), Table.read(second.text)
    if (
        second.type != "table"
        or not upper.width
        or (upper.width, upper.is_html) != (lower.width, lower.is_html)
    ):
        return None
    if first.box and second.box and abs(first.box.width - second.box.width) > 0.1 * first.box.width:
        return None
    pairs = zip(upper.rows[:5], lower.rows, strict=False)
    # A row with an amount in it is data, however often it comes.
    repeated = len(list(takewhile(lambda pair: pair[0] == pair[1] and not _holds_data(pair[0]), pairs)))
    if not upper.is_html:
        return replace(first, text=Table(upper.rows + lower.rows[repeated:]).written())
    # As markup, which keeps merged cells.
    rows = re.findall(r"<tr\b.*?</tr>", second.text, re.IGNORECASE | re.DOTALL)
    head, end, tail = first.text.rpartition("</tr>")
    is_whole = end and len(rows) == len(lower.rows)
    return replace(first, text=head + end + "".join(rows[repeated:]) + tail) if is_whole else None

"""Write what the model did not read into its place, from the text layer."""

import re
import statistics
from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from mmhandlers.media.boxes import Box, clusters
from mmhandlers.tasks.ocr.blocks import BULLET, Block
from mmhandlers.tasks.ocr.gaps import PROSE, Check, Gap
from mmhandlers.tasks.ocr.splicing import as_text, spliced
from mmhandlers.tasks.ocr.tables import Table
from mmhandlers.tasks.ocr.tokens import Layer, tokens_in

LIST_MARK = re.compile(r"(?:[-•·▪●◦‣■]|\d{1,2}[.)]) ")


class Phrase(NamedTuple):
    text: str
    box: Box
    goes_on: bool  # its last word does, on the next line


def phrases_of(layer: Layer, tokens: list[int]) -> list[Phrase]:
    """The whole phrases that hold these tokens."""
    ends = {layer.tokens[token].owner for token in tokens}
    ends |= {owner + 1 for owner in ends if layer.words[owner].is_broken and owner + 1 < len(layer.words)}
    wanted = {layer.words[owner].phrase for owner in ends}
    phrases = []
    for number, members in groupby(layer.words, lambda word: word.phrase):
        if number in wanted:
            words = list(members)
            text = as_text(" ".join(word.text for word in words))
            phrases.append(Phrase(text, Box.around(word.box for word in words), words[-1].is_broken))
    return phrases


def block_from(phrases: list[Phrase], is_html: bool = False) -> Block:
    """Lay phrases out as a table if they stand in rows and columns, and else as running text."""
    box = Box.around(phrase.box for phrase in phrases)
    rows = _rows(phrases)
    is_prose = statistics.median(len(tokens_in(phrase.text)) for phrase in phrases) >= PROSE
    spread = [row for row in rows if sum(bool(re.search(r"\w\w", phrase.text)) for phrase in row) > 1]
    if len(spread) > 1 and not is_prose:
        return Block("table", _table(rows, is_html).written(), box, "text_layer")
    text = ""
    for above, row in zip([None, *rows], rows, strict=False):
        line = BULLET.sub("- ", " ".join(phrase.text for phrase in row))
        is_apart = above and (
            not is_prose or LIST_MARK.match(line) or row[0].box.top - above[0].box.bottom > row[0].box.height
        )
        text += ("" if not above or above[-1].goes_on else "\n" if is_apart else " ") + line
    return Block("list" if LIST_MARK.match(text) else "text", text, box, "text_layer")


def _rows(phrases: list[Phrase]) -> list[list[Phrase]]:
    middles = [phrase.box.grown(0, -phrase.box.height / 4) for phrase in phrases]
    return [
        sorted((phrases[n] for n in row), key=lambda each: each.box.left) for row in clusters(middles, 1e6, 0)
    ]


def _table(rows: list[list[Phrase]], is_html: bool) -> Table:
    """The fullest rows decide the columns, so that a heading across several does not merge them."""
    columns: list[Box] = []
    for row in sorted(rows, key=len, reverse=True):
        for phrase in row:
            span = phrase.box._replace(top=0, bottom=1)
            touched = [number for number, column in enumerate(columns) if span.clipped(column).area]
            if not touched:
                columns.append(span)
            elif len(touched) == 1:
                columns[touched[0]] = Box.around([span, columns[touched[0]]])
    columns.sort()
    cells = [[""] * len(columns) for _ in rows]
    for y, row in enumerate(rows):
        for phrase in row:
            x = max(
                range(len(columns)),
                key=lambda n: phrase.box._replace(top=0, bottom=1).clipped(columns[n]).area,
            )
            cells[y][x] = f"{cells[y][x]} {phrase.text}".strip()
    return Table(cells, is_html)


def place_for(box: Box, block: Block, extents: list[Box | None]) -> int:
    """Find a block's place in reading order: beside its label, or next to its neighbour in its column."""
    if block.type == "footer":
        return len(extents)
    if block.type == "header":
        return next((n for n, other in enumerate(extents) if not other or other.top > box.top), len(extents))
    is_short, places = len(block.text.split()) < PROSE, []
    for number, other in enumerate(extents):
        if other is None:
            continue
        distance = max(box.top - other.bottom, other.top - box.bottom, 0)
        if is_short and not distance and other.right <= box.left and other.height < 3 * box.height:
            places.append((0, box.left - other.right, number + 1))
        else:
            is_in_column = other.left < box.right and box.left < other.right
            is_after = other.top + other.bottom < box.top + box.bottom
            places.append((2 - is_in_column, distance, number + is_after))
    return min(places)[2] if places else len(extents)


def mended(check: Check, gap: Gap, number: int) -> Block:
    """Give the block `number` with the gap's tokens in it."""
    block, alignment = check.blocks[number], check.alignment
    held = [token for token in alignment.pairs if alignment.cell_of(token).block == number]
    table = Table.read(block.text) if block.type == "table" else None
    if held and (table is None or len(held) >= len(gap.tokens)):
        if table is None:
            return replace(block, text=spliced(alignment, gap.tokens, held)[None], source="text_layer")
        if _mend_table(table, check, gap, held):
            return replace(block, text=table.written(), source="text_layer")
    whole = block_from(phrases_of(check.layer, held + gap.tokens), bool(table and table.is_html))
    if block.type in ("table", "text", "list"):
        return whole
    return replace(whole, type=block.type, text="".join(re.findall(r"\A#+ ", block.text)) + whole.text)


def _mend_table(table: Table, check: Check, gap: Gap, held: list[int]) -> bool:
    """Put each lost phrase in the row and column that the cells around it tell. False if they do not."""
    alignment, layer = check.alignment, check.layer
    read: defaultdict[tuple[int, int], list[Box]] = defaultdict(list)
    for token in held:
        read[alignment.cell_of(token).place or (0, 0)].append(layer.word(token).box)
    begun = {layer.word(token).phrase for token in held}
    for place, text in spliced(
        alignment, [n for n in gap.tokens if layer.word(n).phrase in begun], held
    ).items():
        y, x = place or (0, 0)
        table.rows[y][x] = text
    rows, columns = (_usual(read, axis) for axis in (0, 1))
    added: list[tuple[int, list[str]]] = []
    taken = set(read)
    for row in _rows(phrases_of(layer, [n for n in gap.tokens if layer.word(n).phrase not in begun])):
        y, is_new = _row_for(Box.around(phrase.box for phrase in row), rows, len(table.rows))
        cells = [""] * table.width if is_new else table.rows[y]
        added += [(y, cells)] * is_new
        for phrase in row:
            overlaps = {
                x: min(box.right, phrase.box.right) - max(box.left, phrase.box.left)
                for x, box in columns.items()
            }
            x = max(overlaps, key=overlaps.__getitem__)
            if overlaps[x] < -phrase.box.height:
                return False
            cells[x] = f"{cells[x]} {phrase.text}".strip() if is_new or (y, x) in taken else phrase.text
            taken |= set() if is_new else {(y, x)}
    for y, cells in reversed(added):
        table.rows.insert(y, cells)
    return True


def _usual(read: dict[tuple[int, int], list[Box]], axis: int) -> dict[int, Box]:
    """The median box of each row's or column's cells, which one wrong pairing does not move."""
    boxes: defaultdict[int, list[Box]] = defaultdict(list)
    for place, words in read.items():
        boxes[place[axis]].append(Box.around(words))
    return {
        number: Box(*map(statistics.median_low, zip(*each, strict=True))) for number, each in boxes.items()
    }


def _row_for(box: Box, rows: dict[int, Box], count: int) -> tuple[int, bool]:
    """Find the row at this height, or the place for a new one. A row of which nothing was right is reused."""
    middle = (box.top + box.bottom) / 2
    for y, row in rows.items():
        if row.top - box.height / 4 <= middle <= row.bottom + box.height / 4:
            return y, False
    y = max((y + 1 for y, row in rows.items() if row.bottom < middle), default=0)
    if y < count and y not in rows:
        rows[y] = box
        return y, False
    return y, True

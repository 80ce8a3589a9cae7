"""Put words and numbers of the text layer into a text that the model read almost rightly."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from mmhandlers.tasks.ocr.alignment import Alignment
from mmhandlers.tasks.ocr.blocks import Block
from mmhandlers.tasks.ocr.tokens import UNSPACED, Token, tokens_in

MOST_MISREAD = 40  # tokens that are held against those of the layer


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def as_text(words: str) -> str:
    """Keep a page's words from opening a tag or an image in Markdown."""
    return re.sub(r"<(?=[a-zA-Z/!?])", "&lt;", words).replace("![", r"!\[")


def with_numbers_corrected(alignment: Alignment, lost: list[int]) -> list[Block]:
    """Give the blocks with each misread number replaced where it stands, so that their markup is kept."""
    right: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for token in lost:
        if (place := alignment.misreading_of(token)) is not None:
            right[alignment.cells[alignment.tokens[place].owner].block][place] = token
    blocks = list(alignment.blocks)
    for number, wanted in right.items():
        places = [
            n for n, token in enumerate(alignment.tokens) if alignment.cells[token.owner].block == number
        ]
        written = tokens_in(blocks[number].text)
        if [token.key for token in written] == [alignment.tokens[place].key for place in places]:
            edits = [
                Edit(token.start, token.end, alignment.layer.quote(wanted[place], wanted[place]))
                for place, token in zip(places, written, strict=True)
                if place in wanted
            ]
            blocks[number] = replace(
                blocks[number], text=_edited(blocks[number].text, edits), source="text_layer"
            )
    return blocks


def spliced(alignment: Alignment, lost: list[int], held: list[int]) -> dict[tuple[int, int] | None, str]:
    """Give each cell's new text. `held` are the tokens that the block has, which the lost ones go between."""
    layer, anchors = alignment.layer, sorted(held)
    edits: defaultdict[int, list[Edit]] = defaultdict(list)
    for place, members in groupby(lost, lambda token: bisect_left(anchors, token)):
        run = list(members)
        before, after = anchors[place - 1 : place], anchors[place : place + 1]
        is_begun, goes_on = (
            bool(beside) and layer.word(beside[0]).phrase == layer.word(token).phrase
            for beside, token in ((before, run[0]), (after, run[-1]))
        )
        anchor = (after if goes_on and not is_begun else before + after)[0]
        cell = alignment.tokens[alignment.pairs[anchor]].owner
        edits[cell].append(_edit(alignment, anchor, list(_stretches(alignment, run))))
    return {
        alignment.cells[cell].place: _edited(alignment.cells[cell].text, each) for cell, each in edits.items()
    }


def _edited(text: str, edits: list[Edit]) -> str:
    limit = len(text)
    for start, end, words in sorted(edits, reverse=True):
        text, limit = text[: min(start, limit)] + words + text[min(end, limit) :], min(start, limit)
    return text


def _stretches(alignment: Alignment, run: list[int]) -> Iterator[range]:
    """Widen lost tokens by the absent ones beside them in their phrases, such as symbols."""
    layer, wanted = alignment.layer, set(run)
    for token in run:
        for side in (-1, 1):
            beside = token + side
            while 0 <= beside < len(layer.tokens) and beside not in wanted and beside not in alignment.pairs:
                if layer.word(beside).phrase != layer.word(token).phrase:
                    break
                wanted.add(beside)
                beside += side
    for _, members in groupby(enumerate(sorted(wanted)), lambda pair: pair[1] - pair[0]):
        tokens = [token for _, token in members]
        yield range(tokens[0], tokens[-1] + 1)


def _edit(alignment: Alignment, anchor: int, stretches: list[range]) -> Edit:
    layer, known = alignment.layer, alignment.tokens[alignment.pairs[anchor]]
    text, side = alignment.cells[known.owner].text, 1 if anchor < stretches[0][0] else -1
    if len(stretches) == 1 and (misread := _misread(alignment, anchor, side, stretches[0])):
        begins, ends = min(each.start for each in misread), max(each.end for each in misread)
        if not re.search(r"[\\{}<*]", text[begins:ends]):  # or markup would lose its other half
            return Edit(begins, ends, as_text(layer.quote(stretches[0][0], stretches[0][-1])))
    spans = ((layer.tokens[each[0]].start, layer.tokens[each[-1]].end) for each in stretches)
    words = as_text(" ".join(_with_signs(layer.text, *span) for span in spans))
    space = "" if re.match(f"[{UNSPACED}]", known.key) else " "
    if side > 0:
        after = known.end + len(re.findall(r"\A[^\w\s<]*", text[known.end :])[0])
        return Edit(after, after, space + words)
    before = known.start - len(
        re.findall(r"\A[^\w\s>]*", text[max(0, known.start - 8) : known.start][::-1])[0]
    )
    return Edit(before, before, words + space)


def _misread(alignment: Alignment, anchor: int, side: int, stretch: range) -> list[Token]:
    """The answer's tokens next to an anchor, as far as they look like the lost ones. Others may be right."""
    place, found = alignment.pairs[anchor], list[Token]()
    cell, wanted = (
        alignment.tokens[place].owner,
        [alignment.layer.tokens[n] for n in stretch[::side][:MOST_MISREAD]],
    )
    while len(found) < len(wanted) and 0 <= (place := place + side) < len(alignment.tokens):
        token = alignment.tokens[place]
        if place in alignment.used or token.owner != cell or not any(map(token.resembles, wanted)):
            break
        found.append(token)
    return found


def _with_signs(text: str, start: int, end: int) -> str:
    """Widen a stretch by the currency signs and the punctuation that touch it."""
    before = re.findall(r"\A[^\w\s]*", text[max(0, start - 8) : start][::-1])[0]
    return text[start - len(before) : end] + re.findall(r"\A[^\w\s]*", text[end : end + 8])[0]

"""Find what an answer lacks: words of the text layer, empty tables, and lines of ink that no block covers."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from mmhandlers.media.boxes import Box, clusters
from mmhandlers.media.ink import Line
from mmhandlers.tasks.ocr.alignment import Alignment
from mmhandlers.tasks.ocr.blocks import Block
from mmhandlers.tasks.ocr.sheet import FEWEST_STROKES, Sheet, strokes_in
from mmhandlers.tasks.ocr.tokens import tokens_in

SHORTEST_RUN = 3  # words. On pages that were read well, no run was longer than 1.
PROSE = 6  # words in a phrase
MOSTLY_WORDS = 0.08  # of the box around a figure's words: a chart's labels cover less
MATH_SHARE = 0.3  # of a phrase's words


@dataclass
class Gap:
    box: Box
    block: int | None  # the one that should hold it; None for what stands alone
    tokens: list[int] = field(default_factory=list)  # of the layer; none where only ink tells of it
    strokes: int = 0


class Check:
    """Holds an answer against the text layer."""

    def __init__(self, alignment: Alignment) -> None:
        self.alignment, self.layer, self.blocks = alignment, alignment.layer, alignment.blocks
        self.phrases: defaultdict[int, list[int]] = defaultdict(list)
        for token in range(len(self.layer.tokens)):
            self.phrases[self.layer.word(token).phrase].append(token)
        self.judged = self._judged()
        self.lost = self._lost()
        held: defaultdict[int, list[Box]] = defaultdict(list)
        for token in alignment.pairs:
            held[alignment.cell_of(token).block].append(self.layer.word(token).box)
        # Where each block stands: by its own word, or by the words that it holds.
        self.extents = [
            block.box or (Box.around(held[number]) if number in held else None)
            for number, block in enumerate(self.blocks)
        ]

    @property
    def coverage(self) -> float | None:
        return (
            sum(token in self.alignment.pairs for token in self.judged) / len(self.judged)
            if self.judged
            else None
        )

    def _judged(self) -> list[int]:
        """Leave out what an answer need not hold as the layer does: formulas, labels, line numbers."""
        words = self.layer.words
        drawn = [block.box for block in self.blocks if block.box and self._is_drawn(block, block.box)]
        margin = min((word.box.left for word in words if not word.text.isdecimal()), default=0)
        judged = []
        for tokens in self.phrases.values():
            inside = words[self.layer.tokens[tokens[0]].owner : self.layer.tokens[tokens[-1]].owner + 1]
            is_line_number = len(inside) == 1 and len(inside[0].text) <= 2 and inside[0].box.right < margin
            if not is_line_number and sum(word.is_minor for word in inside) < MATH_SHARE * len(inside):
                boxes = ((token, self.layer.word(token)) for token in tokens)
                judged += [
                    n
                    for n, word in boxes
                    if not word.is_minor and not any(word.box.share_in(box) > 0.3 for box in drawn)
                ]
        return judged

    def _is_drawn(self, block: Block, box: Box) -> bool:
        if block.type == "figure":
            inside = [word.box for word in self.layer.words if word.box.share_in(box) > 0.5]
            if not inside or 2 * len(inside) > len(self.layer.words):
                return False
            return sum(each.area for each in inside) < MOSTLY_WORDS * Box.around(inside).area
        return block.type == "formula" and bool(block.text)

    def _lost(self) -> list[int]:
        """List absent numbers, runs of absent words, and whole phrases. A word that is misspelt is none."""
        pairs, tokens = self.alignment.pairs, self.layer.tokens
        lost = set()
        for is_found, members in groupby(self.judged, pairs.__contains__):
            run = [] if is_found else list(members)
            lost |= {token for token in run if tokens[token].is_number or len(run) >= SHORTEST_RUN}
        judged = set(self.judged)
        for phrase in self.phrases.values():
            if judged.issuperset(phrase) and not any(token in pairs for token in phrase):
                lost |= set(phrase) if sum(len(tokens[token].key) for token in phrase) > 1 else set()
        return sorted(lost)

    def gaps(self) -> list[Gap]:
        owned: defaultdict[int | None, list[int]] = defaultdict(list)
        for _, members in groupby(self.lost, lambda token: self.layer.word(token).phrase):
            tokens = list(members)
            owned[self._owner(tokens[0])] += tokens
        alone = self._gathered(owned.pop(None, []))
        gaps = [
            Gap(Box.around(self.layer.word(token).box for token in tokens), None, tokens) for tokens in alone
        ]
        for number, tokens in owned.items():
            boxes = [self.extents[number or 0], *(self.layer.word(token).box for token in tokens)]
            gaps.append(Gap(Box.around(filter(None, boxes)), number, tokens))
        return gaps

    def _owner(self, token: int) -> int | None:
        word, pairs = self.layer.word(token), self.alignment.pairs
        if beside := [each for each in self.phrases[word.phrase] if each in pairs]:
            return self.alignment.cell_of(min(beside, key=lambda each: abs(each - token))).block
        if (place := self.alignment.misreading_of(token)) is not None:
            return self.alignment.cells[self.alignment.tokens[place].owner].block
        line = Box.around(self.layer.word(each).box for each in self.phrases[word.phrase])
        around = [
            (box.area, number)
            for number, box in enumerate(self.extents)
            if box and self.blocks[number].type not in ("figure", "formula") and line.share_in(box) > 0.5
        ]
        return min(around)[1] if around else None

    def _gathered(self, tokens: list[int]) -> list[list[int]]:
        """Gather loose phrases: prose with its neighbours, and short ones across the page, as a table."""
        phrases = [
            list(members) for _, members in groupby(tokens, lambda token: self.layer.word(token).phrase)
        ]
        boxes = [Box.around(self.layer.word(token).box for token in phrase) for phrase in phrases]
        if not boxes:
            return []
        height = statistics.median(min(box.height, box.width) for box in boxes)
        rows = clusters([box.grown(0, -box.height / 4) for box in boxes], 1e6, 0)
        groups, short = [], [n for row in rows if sum(len(phrases[n]) < PROSE for n in row) > 2 for n in row]
        rest = sorted(set(range(len(boxes))) - set(short))
        for found in clusters([boxes[n] for n in rest], height, 1.5 * height):
            members = [rest[n] for n in found]
            if any(len(phrases[n]) >= PROSE or self.layer.word(phrases[n][0]).turn for n in members):
                groups.append(members)
            else:
                short += members
        groups += [
            [short[n] for n in members] for members in clusters([boxes[n] for n in short], 1e6, 3 * height)
        ]
        return [sorted(token for number in members for token in phrases[number]) for members in groups]


def unread_lines(sheet: Sheet, boxes: list[Box]) -> list[Line]:
    """The lines of ink whose middle touches none of the boxes."""
    if not boxes or not sheet.lines:
        return sheet.lines
    left, top, right, bottom = np.array(boxes).T
    middles = ((line, line.box.grown(-line.box.width / 4, -line.box.height / 4)) for line in sheet.lines)
    return [
        line
        for line, box in middles
        if not ((left < box.right) & (right > box.left) & (top < box.bottom) & (bottom > box.top)).any()
    ]


def is_empty_table(block: Block) -> bool:
    return block.type == "table" and not tokens_in(block.text)


def ink_gaps(sheet: Sheet, blocks: list[Block]) -> list[Gap]:
    """Find lines that the text layer does not explain, where they lie in an empty table or in no block."""
    lines = unread_lines(sheet, [word.box for word in sheet.words])
    gaps = [
        Gap(
            block.box,
            number,
            strokes=strokes_in([line for line in lines if line.box.share_in(block.box) > 0.5]),
        )
        for number, block in enumerate(blocks)
        if block.box and is_empty_table(block)
    ]
    if all(block.box for block in blocks):
        loose = unread_lines(
            sheet, [word.box for word in sheet.words] + [each.box for each in blocks if each.box]
        )
        height = statistics.median(line.box.height for line in loose) if loose else 0
        for members in clusters([line.box for line in loose], 3 * height, 1.5 * height):
            found = [loose[number] for number in members]
            box = Box.around(line.box for line in found).grown(2 * height, 0)  # a last word makes no line
            gaps.append(Gap(box, None, strokes=strokes_in(found)))
    return [gap for gap in gaps if gap.strokes >= FEWEST_STROKES]

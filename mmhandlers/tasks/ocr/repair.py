"""Check a page's blocks, read again what they lack, and fill in the rest from the text layer."""

from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from mmhandlers.media.boxes import Box
from mmhandlers.tasks.ocr.alignment import Alignment
from mmhandlers.tasks.ocr.asking import Asker, attempts
from mmhandlers.tasks.ocr.blocks import AMOUNT, Block, blocks_in, text_of
from mmhandlers.tasks.ocr.filling import block_from, mended, phrases_of, place_for
from mmhandlers.tasks.ocr.gaps import Check, Gap, ink_gaps, is_empty_table, unread_lines
from mmhandlers.tasks.ocr.sheet import Sheet, strokes_in
from mmhandlers.tasks.ocr.splicing import with_numbers_corrected
from mmhandlers.tasks.ocr.tokens import Layer, tokens_in

MOST_CROPS = 12  # for a page: the largest gaps
SPARE_TOKENS = 48
MARGIN = 0.003  # around a crop, of the page's longer side
EDGE = 0.08  # of the page, where a line that stands alone is a header or a footer
AGREEMENT, FEWEST_TOKENS = 0.2, 20  # an answer of some length that has less of the layer contradicts it
MENTIONED_STROKES = 30  # less ink than this may be a logo or a signature
QUOTED = 60


@dataclass
class Verdict:
    blocks: list[Block]
    coverage: float | None = None
    filled: list[str] = field(default_factory=list)  # what was taken from the text layer
    problems: list[str] = field(default_factory=list)  # each reads on from "Page 4 "


class Repair:
    def __init__(self, sheet: Sheet, asker: Asker, blocks: list[Block]) -> None:
        self.sheet, self.asker, self.layer = sheet, asker, Layer(sheet.words)
        self.check = self._checked(blocks)
        self.problems: list[str] = []

    def _checked(self, blocks: list[Block]) -> Check:
        return Check(Alignment(self.layer, blocks))

    def run(self, may_change: bool) -> Generator[Any, Any, Verdict]:
        """Without `may_change`, it only judges."""
        if self._is_contradicted():
            problem = (
                "was read as other words than its text layer holds. One of the two is wrong; look at it."
            )
            return Verdict(self.check.blocks, None, [], [problem])
        filled = []
        if may_change:
            self._drop_repeats()
            yield from self._read_again()
            filled = [] if self._is_contradicted() else self._fill()
        if lost := self.check.lost:
            quoted = "; ".join(_stretches(self.layer, lost))[:QUOTED]
            self.problems.append(f'has {len(lost)} words or numbers that the reply lacks, from "{quoted}".')
        if not self.sheet.words and any(
            is_empty_table(block) and not block.box for block in self.check.blocks
        ):
            self.problems.append("has a table that was read as empty.")
        # A scan with a stamp in its text layer cannot be judged by that stamp.
        unexplained = unread_lines(self.sheet, [word.box for word in self.sheet.words])
        is_judged = 2 * strokes_in(unexplained) <= strokes_in(self.sheet.lines)
        return Verdict(self.check.blocks, self.check.coverage if is_judged else None, filled, self.problems)

    def _is_contradicted(self) -> bool:
        """A font with a wrong map to Unicode gives a layer that looks sound."""
        check, judged = self.check, len(self.check.judged)
        written = len({token.key for token in check.alignment.tokens})
        wanted = len({self.layer.tokens[token].key for token in check.judged})
        return judged >= FEWEST_TOKENS and 2 * written >= wanted and (check.coverage or 0) < AGREEMENT

    def _drop_repeats(self) -> None:
        """Drop a block that repeats another, where the page has its words only once."""
        alignment, blocks = self.check.alignment, self.check.blocks
        held = Counter(alignment.cell_of(token).block for token in alignment.pairs)
        most = {
            block.text: held[number]
            for number, block in sorted(enumerate(blocks), key=lambda each: held[each[0]])
        }
        kept = [
            block
            for number, block in enumerate(blocks)
            if 4 * held[number] >= most[block.text] or (block.box and self._has_other_ink(block.box))
        ]
        if len(kept) < len(blocks):
            self.check = self._checked(kept)

    def _has_other_ink(self, box: Box) -> bool:
        lines = unread_lines(self.sheet, [word.box for word in self.sheet.words])
        return any(line.box.share_in(box) > 0.5 for line in lines)

    def _read_again(self) -> Generator[Any, Any, None]:
        blocks = self.check.blocks
        gaps = self.check.gaps()
        gaps += [
            gap
            for gap in ink_gaps(self.sheet, blocks)
            if gap.block is None or all(gap.block != each.block for each in gaps)
        ]
        gaps = [
            gap
            for gap in gaps
            if self._type_of(gap) not in self.asker.options.left_out and not self._is_sideways(gap)
        ]
        gaps.sort(key=lambda gap: -(gap.strokes or 10 * len(gap.tokens)))
        asked = [self._job(gap) for gap in gaps[:MOST_CROPS]]
        results = yield from attempts([job for job, _ in asked])
        unread = gaps[MOST_CROPS:]
        for gap, (_, shown), result in zip(gaps, asked, results, strict=False):
            is_whole = result and result.finish_reason == "stop"
            found = blocks_in(result.text, self.asker.reader, shown) if result and is_whole else []
            if not self._take(gap, None if gap.block is None else blocks[gap.block], found):
                unread.append(gap)
        for gap in unread:
            if gap.strokes >= MENTIONED_STROKES or (gap.strokes and gap.block is not None):
                top = round(100 * self.sheet.fractions(gap.box).top)
                what = "text" if gap.block is None else "a table"
                self.problems.append(f"has {what} that could not be read, {top}% down the page.")

    def _is_sideways(self, gap: Gap) -> bool:
        return bool(gap.tokens) and all(self.layer.word(token).turn for token in gap.tokens)

    def _job(self, gap: Gap) -> tuple[Any, Box]:
        margin = MARGIN * max(self.sheet.box.width, self.sheet.box.height)
        mode = "table" if self._type_of(gap) == "table" else "text"
        box = gap.box.grown(margin, margin)
        letters = sum(len(word.text) + 1 for word in self.sheet.words if word.box.share_in(box) > 0.5)
        # About a token a letter is ample, and a crop that goes wrong would otherwise write thousands.
        most = min(SPARE_TOKENS + letters + gap.strokes, self.asker.sampling.max_new_tokens)
        return self.asker.crop_job(self.sheet, box, mode, max_new_tokens=most)

    def _type_of(self, gap: Gap) -> str | None:
        if gap.block is not None:
            return self.check.blocks[gap.block].type
        if not self.asker.tells_places:
            return None
        box = self.sheet.fractions(gap.box)
        is_in_margin = box.right < EDGE or box.left > 1 - EDGE
        return "header" if box.bottom < EDGE or is_in_margin else "footer" if box.top > 1 - EDGE else None

    def _take(self, gap: Gap, old: Block | None, found: list[Block]) -> bool:
        """Use a crop's blocks if they bring the answer nearer to the page. False if it told nothing."""
        kind = old.type if old else self._type_of(gap)
        fresh = [
            _fitted(block, gap.box, kind)
            for block in found
            if block.type != "figure" and tokens_in(block.text)
        ]
        if not fresh:
            return old is None and any(block.type == "figure" for block in found)
        if old and len(fresh) == 1 and old.type != "table":
            marks = old.text[: len(old.text) - len(old.text.lstrip("# "))]
            fresh = [replace(old, text=marks + fresh[0].text.lstrip("# "), box=fresh[0].box)]
        after = self._checked(self._with(fresh, old, gap.box))
        if gap.tokens:
            is_better = (
                len(after.lost) < len(self.check.lost) and after.alignment.worth > self.check.alignment.worth
            )
        else:
            is_better = _is_new(text_of(fresh), text_of(self.check.blocks))
        if is_better:
            self.check = after
        return True

    def _with(self, fresh: list[Block], old: Block | None, box: Box) -> list[Block]:
        blocks = self.check.blocks
        if old:
            place = next(number for number, block in enumerate(blocks) if block is old)
        else:
            place = place_for(box, fresh[0], self.check.extents)
        return [*blocks[:place], *fresh, *blocks[place + bool(old) :]]

    def _fill(self) -> list[str]:
        lost = self.check.lost
        if (corrected := with_numbers_corrected(self.check.alignment, lost)) != self.check.blocks:
            self.check = self._checked(corrected)
        if gaps := self.check.gaps():
            self._fill_gaps(gaps)
        filled = sorted(set(lost) - set(self.check.lost))
        if any(self.layer.tokens[token].is_number for token in lost):
            self._warn_of_invented_numbers()
        return _stretches(self.layer, filled)

    def _warn_of_invented_numbers(self) -> None:
        """A number that was filled in may stand beside the model's misreading of it."""
        alignment, known = self.check.alignment, {token.key for token in self.layer.tokens}
        strays = (token.key for token in alignment.tokens if token.key not in known)
        if amount := next(filter(AMOUNT.fullmatch, strays), None):
            self.problems.append(
                f"was read with the number {amount[:QUOTED]}, which its text layer does not have."
            )

    def _fill_gaps(self, gaps: list[Gap]) -> None:
        check = self.check
        blocks, extents = list(check.blocks), list(check.extents)
        owned = {gap.block: gap for gap in gaps if gap.block is not None}
        for number, gap in owned.items():
            blocks[number] = mended(check, gap, number)
        still = set(self._checked(blocks).lost)
        for number, gap in owned.items():
            if still.issuperset(gap.tokens):
                blocks[number] = check.blocks[number]
        for gap in gaps:
            if gap.block is None:
                block = block_from(phrases_of(self.layer, gap.tokens))
                block = replace(block, type=self._type_of(gap) or block.type)
                place = place_for(gap.box, block, extents)
                blocks.insert(place, block)
                extents.insert(place, gap.box)
        self.check = self._checked(blocks)


def _fitted(block: Block, crop: Box, kind: str | None) -> Block:
    """A crop has no header of its own, whatever the model made of its first line."""
    box = block.box.clipped(crop.grown(4, 4)) if block.box else crop
    own = "text" if block.type in ("header", "footer") else block.type
    return replace(block, box=box if box.area else crop, type=kind if kind in ("header", "footer") else own)


def _is_new(text: str, page: str) -> bool:
    """Say whether most of its pairs of words are not on the page already, as they are when a box was off."""
    new, known = ([token.key for token in tokens_in(each)] for each in (text, page))
    pairs = set(pairwise(new))
    return 2 * len(pairs - set(pairwise(known))) > len(pairs) if pairs else not set(new) & set(known)


def _stretches(layer: Layer, tokens: list[int]) -> list[str]:
    """Quote each run of neighbouring tokens."""
    known = set(tokens)
    starts = [layer.tokens[token].start for token in tokens if token - 1 not in known]
    ends = [layer.tokens[token].end for token in tokens if token + 1 not in known]
    return [layer.text[start:end] for start, end in zip(starts, ends, strict=True)]

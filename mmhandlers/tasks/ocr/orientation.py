"""Find the turn that brings a page upright.

A text layer states it. On a scan, the ink suggests it, but only Latin letters are sure to reach up more often
than down. So the model is shown a piece of a suspect page twice in each turn: it reads the same words only
where it can read.
"""

import re
from collections.abc import Generator
from difflib import SequenceMatcher
from typing import Any

from mmhandlers.media.boxes import Box, clusters
from mmhandlers.media.inspection import Inspection
from mmhandlers.media.pdf.words import turn_of
from mmhandlers.processing.jobs import Generate
from mmhandlers.tasks.ocr.asking import Asker, attempts
from mmhandlers.tasks.ocr.sheet import Sheet, grain, strokes_in

SUSPECT_LEAN, SURE_LEAN = 0.03, 0.15  # upright Latin print measures 0.13 to 0.37; Greek, down to -0.27
LETTERS_TO_A_STROKE = 0.25  # at least, in a layer that holds the page's text and not only a stamp
SAMPLE_TOKENS = 48
ZOOMS = (1, 0.7)
FEWEST_LETTERS = 20
LEGIBLE, CLEARLY_BETTER = 0.6, 0.15  # as shares of letters that two readings have in common


def upright_turn(seen: Inspection, asker: Asker) -> Generator[Any, Any, int]:
    across = grain(seen)
    lines = [] if across is None else seen.lines[across]
    if seen.words and sum(len(word.text) for word in seen.words) >= LETTERS_TO_A_STROKE * strokes_in(lines):
        return turn_of(seen.words)
    if across is None:
        return 0
    lean = sum(line.lean * line.strokes for line in lines) / strokes_in(lines)
    if across == 0 and lean > -SUSPECT_LEAN:
        return 0
    likely = across if lean > 0 else across + 180
    first = likely if across and abs(lean) >= SURE_LEAN else 0
    sample, scores = _sample(Sheet.of(seen, likely)).turned(-likely), {}
    for turn in dict.fromkeys((first, likely, (likely + 180) % 360)):
        results = yield from attempts(_jobs(Sheet.of(seen, turn), sample, asker))
        readings = [re.sub(r"<[^<>]*>|[\W_]", "", each.text if each else "") for each in results]
        scores[turn] = _agreement(*readings)
        if turn != likely and abs(lean) >= SURE_LEAN and readings[0].isascii():
            scores[turn] /= 2  # a strong model reads these letters any way round, and their ink is sure
        if scores[turn] > 1 - CLEARLY_BETTER:
            break
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > max(LEGIBLE, scores[first] + CLEARLY_BETTER) else first


def _sample(sheet: Sheet) -> Box:
    """The fullest line and its neighbours, in fractions of the page. Cut words would make the model guess."""
    best = max(sheet.lines, key=lambda line: line.strokes).box
    band = best.grown(sheet.box.width, 1.5 * best.height)
    boxes = [line.box for line in sheet.lines if line.box.clipped(band).area]
    groups = (
        Box.around(boxes[n] for n in members) for members in clusters(boxes, 2 * best.height, best.height)
    )
    around = next(box for box in groups if best.share_in(box) > 0.5)
    return sheet.fractions(around.grown(3 * best.height, best.height / 4))


def _jobs(sheet: Sheet, sample: Box, asker: Asker) -> list[Generate]:
    box = sample.turned(sheet.turn).scaled(sheet.box.width, sheet.box.height)
    pictures = (sheet.crop(box, asker.tile, zoom).picture for zoom in ZOOMS)
    return [asker.job(each, max_new_tokens=SAMPLE_TOKENS, temperature=0, stop=()) for each in pictures]


def _agreement(first: str, second: str) -> float:
    length = min(len(first), len(second))
    if min(len(set(first)), len(set(second))) < FEWEST_LETTERS / 2 or length < FEWEST_LETTERS:
        return 0
    runs = SequenceMatcher(None, first[:length], second[:length], autojunk=False).get_matching_blocks()
    return sum(run.size for run in runs if run.size >= 3) / length

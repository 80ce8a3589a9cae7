"""Find the turn that brings a page upright.

A text layer states it. On a scan, the ink suggests it, but only Latin letters are sure to reach up more often
than down. So the model is shown a piece of a suspect page twice in each turn: it reads the same words only
where it can read.
"""

import re
from collections.abc import Generator
from difflib import SequenceMatcher
from typing import Any

from mmhandlers.media.boxes import Box
from mmhandlers.media.inspection import Inspection
from mmhandlers.media.pdf.words import turn_of
from mmhandlers.processing.jobs import Generate, Generation
from mmhandlers.tasks.ocr.asking import Asker, attempts
from mmhandlers.tasks.ocr.sheet import Sheet, grain, strokes_in

SUSPECT_LEAN, SURE_LEAN = 0.03, 0.15  # upright print in Latin letters measures 0.13 to 0.37
LETTERS_TO_A_STROKE = 0.25  # at least, in a layer that holds the page's text and not only a stamp
SAMPLE_TOKENS, SAMPLE_LINES, SAMPLE_WIDTH = 48, 2, 16  # its width in heights of a line
ZOOMS = (1, 0.7)
FEWEST_LETTERS = 12
CLEARLY_BETTER = 0.15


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
    first = likely if abs(lean) >= SURE_LEAN else 0
    turns = list(dict.fromkeys((first, likely, (likely + 180) % 360)))
    sample = _sample(Sheet.of(seen, likely)).turned(-likely)
    scores = {}
    for turn in turns:
        scores[turn] = _agreement(*(yield from attempts(_jobs(Sheet.of(seen, turn), sample, asker))))
        if scores[turn] > 1 - CLEARLY_BETTER:
            break
    return next(turn for turn, score in scores.items() if score > max(scores.values()) - CLEARLY_BETTER)


def _sample(sheet: Sheet) -> Box:
    """A few whole lines around the fullest one, in fractions of the page."""
    best = max(sheet.lines, key=lambda line: line.strokes).box
    height = best.height
    column = Box(best.left, 0, min(best.left + SAMPLE_WIDTH * height, sheet.box.right), sheet.box.bottom)
    near = column.clipped(best.grown(column.width, 1.3 * SAMPLE_LINES * height))
    boxes = [line.box.clipped(column) for line in sheet.lines if line.box.clipped(near).area]
    return sheet.fractions(Box.around(boxes).grown(height / 4, height / 4))


def _jobs(sheet: Sheet, sample: Box, asker: Asker) -> list[Generate]:
    box = sample.turned(sheet.turn).scaled(sheet.box.width, sheet.box.height)
    pictures = (sheet.crop(box, asker.tile, zoom).picture for zoom in ZOOMS)
    return [asker.job(each, max_new_tokens=SAMPLE_TOKENS, temperature=0, stop=()) for each in pictures]


def _agreement(*results: Generation | None) -> float:
    first, second = (re.sub(r"<[^<>]*>|[\W_]", "", each.text if each else "") for each in results)
    length = min(len(first), len(second))
    if min(len(set(first)), len(set(second))) < FEWEST_LETTERS / 2 or length < FEWEST_LETTERS:
        return 0
    runs = SequenceMatcher(None, first[:length], second[:length], autojunk=False).get_matching_blocks()
    return sum(run.size for run in runs if run.size >= 3) / length

"""A page once it is upright: what is known to be on it, and crops of it for the model."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from PIL import Image

from mmhandlers.media.boxes import WHOLE, Box
from mmhandlers.media.ink import Line
from mmhandlers.media.inspection import Inspection
from mmhandlers.media.parts import Picture
from mmhandlers.media.pdf.words import Word

FEWEST_STROKES = 10  # about two words
CLEARLY = 2.5  # times as many strokes run with the lines of a text as across them; a photo has no such grain
TILES_A_SIDE = 4
FEWEST_TILES = (3, 4)  # across and down
MARGIN = 0.3  # of a tile
TILE_TO_WIDTH = 0.4  # at most, so that the crops of a long receipt are not shrunk as its whole is


class Crop(NamedTuple):
    picture: Picture
    shown: Box  # with the white that was added, in the sheet's pixels


@dataclass(frozen=True)
class Sheet:
    """Boxes are in its pixels."""

    picture: Picture
    source: Picture
    turn: int
    box: Box
    words: list[Word]
    lines: list[Line]  # none unless the page looks like text

    @classmethod
    def of(cls, seen: Inspection, turn: int) -> "Sheet":
        size = seen.size[:: -1 if turn % 180 else 1]
        words = [
            word._replace(box=word.box.turned(turn).scaled(*size), turn=(word.turn - turn) % 360)
            for word in seen.words
        ]
        found = seen.lines[turn % 180] if grain(seen) == turn % 180 else []
        lines = [line._replace(box=line.box.turned(turn - turn % 180).scaled(*size)) for line in found]
        return cls(seen.picture.turn(turn), seen.source.turn(turn), turn, Box(0, 0, *size), words, lines)

    def fractions(self, box: Box) -> Box:
        return box.scaled(1 / self.box.width, 1 / self.box.height).clipped(WHOLE)

    def crop(self, box: Box, tile: int | None, zoom: float = 1) -> Crop:
        """Cut out a box, for a model whose tiles have the side `tile`, or that has none.

        granite-docling invents text on a bare crop, so a model of tiles gets it on a white page, at the scale
        of the whole. White tiles cost little: their features are cached.
        """
        box = box.clipped(self.box)
        picture = self.source.crop(*self.fractions(box))
        if not tile:
            return Crop(
                picture if zoom == 1 else replace(picture, render=partial(_zoomed, picture, zoom)), box
            )
        sides = self.box.width, self.box.height
        unit = min(max(sides) / TILES_A_SIDE, min(sides) * TILE_TO_WIDTH) / zoom
        unit = max(unit, max(box.width, box.height) / (TILES_A_SIDE - 2 * MARGIN))
        across, down = (
            max(least, math.ceil(side / unit + 2 * MARGIN - 1e-6))
            for side, least in zip((box.width, box.height), FEWEST_TILES, strict=True)
        )
        most = (across * down + 1) * tile**2  # with the overview
        sizing = replace(picture.sizing, max_pixels=min(most, picture.sizing.max_pixels or most))
        render = partial(_on_white, picture, unit / box.width, across, down)
        identity = picture.identity and (picture.identity, "on white", unit, across, down)
        shown = Box(0, 0, across * unit, down * unit).moved(box.left - MARGIN * unit, box.top - MARGIN * unit)
        return Crop(replace(picture, render=render, sizing=sizing, identity=identity), shown)


def strokes_in(lines: list[Line]) -> int:
    return sum(line.strokes for line in lines)


def grain(seen: Inspection) -> int | None:
    """The turn, 0 or 90, after which the page's lines run across. None where it does not look like text."""
    strokes = {turn: strokes_in(lines) for turn, lines in seen.lines.items()}
    return next(
        (turn for turn in strokes if strokes[turn] >= max(FEWEST_STROKES, CLEARLY * strokes[90 - turn])), None
    )


def _zoomed(crop: Picture, zoom: float, _: int | None) -> Image.Image:
    image = crop.render(None)
    return image.resize((math.ceil(image.width * zoom), math.ceil(image.height * zoom)))


def _on_white(crop: Picture, unit_to_width: float, across: int, down: int, _: int | None) -> Image.Image:
    image = crop.render(None)
    unit = math.ceil(image.width * unit_to_width)
    canvas = Image.new("RGB", (across * unit, down * unit), "white")
    canvas.paste(image, (int(MARGIN * unit),) * 2)
    return canvas

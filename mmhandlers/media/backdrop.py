"""Choose what to put behind a transparent image: white, unless that would hide its content."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

WHITE, GREY, BLACK = 255, 128, 0
TILES, TILE = 32, 8  # the content is sampled on a grid of so many tiles a side, each of so many points
FAINTEST = 24  # levels of contrast that make an edge
CLEARER = 4  # an edge is hidden by a backdrop if it is this many times stronger on the opposite one
TEXTURE = 8  # levels of contrast that make a light surface more than blank
FEWEST_STROKES = 6  # tiles


def backdrop_for(rgba: Image.Image) -> int:
    """White; black for light content; grey where there is dark content too."""
    if (box := rgba.getbbox()) is None:
        return WHITE
    margin = max(box[2] - box[0], box[3] - box[1]) // TILES + 1
    box = (
        max(box[0] - margin, 0),
        max(box[1] - margin, 0),
        min(box[2] + margin, rgba.width),
        min(box[3] + margin, rgba.height),
    )
    sample = rgba.resize((TILES * TILE + 1,) * 2, Image.Resampling.NEAREST, box)
    alpha = np.asarray(sample.getchannel("A"), np.float32)
    if alpha.min() > 255 - FAINTEST:
        return WHITE
    over_black = np.asarray(sample.convert("L"), np.float32) * alpha / 255
    over_white = _tiles(over_black + 255 - alpha)
    on_white, on_black = np.ptp(over_white, axis=2), np.ptp(_tiles(over_black), axis=2)
    light, dark = _hidden(on_white, on_black), _hidden(on_black, on_white)
    shown = ~light & ((on_white > TEXTURE) | (over_white.min(axis=2) < 255 - 2 * FAINTEST))
    # A light edge beside something that shows is only its outline, as on a white shoe or a white page.
    strokes = light & ~_beside(shown | (_tiles(alpha).min(axis=2) > 255 - FAINTEST))
    if strokes.sum() < FEWEST_STROKES and light.sum() <= 4 * shown.sum():
        return WHITE
    return GREY if dark.sum() >= FEWEST_STROKES else BLACK


def flatten(rgb: Image.Image, alpha: Image.Image, backdrop: int) -> Image.Image:
    """`alpha` is a mask, or an image with an alpha channel."""
    flat = Image.new("RGB", rgb.size, (backdrop,) * 3)
    flat.paste(rgb, mask=alpha)
    return flat


def _tiles(values: np.ndarray) -> np.ndarray:
    """They overlap by a point, so that no edge falls between two."""
    return sliding_window_view(values, (TILE + 1,) * 2)[::TILE, ::TILE].reshape(TILES, TILES, -1)


def _hidden(contrast: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    hidden: np.ndarray = otherwise > np.maximum(FAINTEST, CLEARER * contrast)
    return hidden


def _beside(tiles: np.ndarray) -> np.ndarray:
    return np.asarray(sliding_window_view(np.pad(tiles, 2), (5, 5)).any(axis=(2, 3)))

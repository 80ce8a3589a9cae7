"""Convert to sRGB from a colour space that is given by numbers and not by a profile. HDR is tone-mapped."""

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

Primaries = tuple[float, ...]  # x and y of white, red, green and blue, as in a PNG
Curve = Literal["sRGB", "PQ", "HLG"] | float  # a number is an exponent

SRGB: Primaries = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
# By the codes of ITU-T H.273. Those of ordinary television are so near to sRGB that viewers take them for it.
PRIMARIES: dict[int, Primaries] = {
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
CURVES: dict[int, Curve] = {8: 1.0, 16: "PQ", 17: 2.6, 18: "HLG"}
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
PAPER_NITS, HLG_PEAK_NITS = 203, 1_000  # as in ITU-R BT.2408
KNEE = 0.7  # HDR light is kept up to this share of paper white; what is brighter shares the rest of the scale
TABLE_SIZE = 65  # the most that Pillow takes


class ColourSpace(NamedTuple):
    primaries: Primaries = SRGB
    curve: Curve = "sRGB"

    @classmethod
    def from_codes(cls, primaries: int, transfer: int) -> "ColourSpace":
        space = cls(PRIMARIES.get(primaries, SRGB), CURVES.get(transfer, "sRGB"))
        return (
            space._replace(primaries=PRIMARIES[9]) if space.is_hdr and primaries == 2 else space
        )  # unstated

    @classmethod
    def from_png(cls, gamma: float | None, chromaticity: Primaries | None) -> "ColourSpace":
        """A value that is absurd, or next to sRGB's, counts as sRGB's."""
        curve: Curve = 1 / gamma if gamma and 0.2 <= gamma <= 2 and abs(1 / gamma - 2.2) > 0.11 else "sRGB"
        if not chromaticity or len(chromaticity) != 8 or np.allclose(chromaticity, SRGB, atol=0.01):
            return cls(SRGB, curve)
        # Red, green and blue must enclose an area, with white inside it.
        white, corners = _xyz(chromaticity)
        is_real = np.linalg.det(corners) > 0.05 and (np.linalg.solve(corners, white) > 0.01).all()
        return cls(tuple(chromaticity) if is_real else SRGB, curve)

    @property
    def is_hdr(self) -> bool:
        return self.curve in ("PQ", "HLG")

    def to_srgb(self, rgb: Image.Image) -> Image.Image:
        if self.primaries == SRGB and not self.is_hdr:
            levels = _encoded(_light(np.linspace(0, 1, 256), self.curve))
            return rgb.point((levels * 255).round().astype(int).tolist() * 3)
        return rgb.filter(_table(self))


@lru_cache(maxsize=8)
def _table(space: ColourSpace) -> ImageFilter.Color3DLUT:
    """FFmpeg's own tone mapping takes seconds to set up, for each video."""
    signal = np.indices((TABLE_SIZE,) * 3)[::-1].reshape(3, -1).T / (TABLE_SIZE - 1)  # red varies fastest
    matrix = np.linalg.solve(_to_cones(SRGB), _to_cones(space.primaries))
    light = (_light(signal, space.curve) @ matrix.T).clip(0)
    if space.is_hdr:  # each channel alone, so that highlights pale towards white as in an ordinary camera
        light = np.where(light > KNEE, 1 - (1 - KNEE) ** 2 / (light.clip(KNEE) + 1 - 2 * KNEE), light)
    return ImageFilter.Color3DLUT(TABLE_SIZE, _encoded(light).astype(np.float32).ravel())


def _xyz(primaries: Primaries) -> tuple[np.ndarray, np.ndarray]:
    """White, and the three primaries as columns."""
    x, y = np.reshape(primaries, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    return points[:, 0], points[:, 1:]


def _to_cones(primaries: Primaries) -> np.ndarray:
    """From linear RGB to the eye's responses, adapted so that white gives 1 in each."""
    white, corners = _xyz(primaries)
    cones: np.ndarray = BRADFORD @ (corners * np.linalg.solve(corners, white)) / (BRADFORD @ white)[:, None]
    return cones


def _light(signal: np.ndarray, curve: Curve) -> np.ndarray:
    """Linear light, where 1 is the white of paper. The constants are those of ITU-R BT.2100 and of sRGB."""
    light: np.ndarray
    if curve == "PQ":
        root = signal ** (1 / 78.84375)
        light = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light *= 10_000 / PAPER_NITS
    elif curve == "HLG":
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        light = scene * (scene @ [[0.2627], [0.678], [0.0593]]) ** 0.2 * HLG_PEAK_NITS / PAPER_NITS
    elif curve == "sRGB":
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        light = signal**curve
    return light


def _encoded(light: np.ndarray) -> np.ndarray:
    light = light.clip(0, 1)
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)

"""Warn of what a model will not see of a picture: what its decoder lost, and text shrunk past reading."""

from mmhandlers.media.notes import LEGIBLE_PIXELS, Notes
from mmhandlers.media.parts import Picture
from mmhandlers.processing.sizing import Size

STRIP_RATIO = 5  # a receipt or a scrolling screenshot
NARROWEST_STRIP = 128  # pixels, for a line of some forty letters


def picture_warnings(picture: Picture, notes: Notes, size: Size, scale: float | None) -> tuple[str, ...]:
    """List the warnings. The model gets the decoded `size` times `scale`; None if it reads no text."""
    warnings = list(notes.warnings)
    if scale is not None and _is_illegible(notes, size, scale):
        width, height = (max(1, round(side * scale)) for side in size)
        warnings.append(
            f"reached the model at about {width} x {height} pixels, too small for text to be read. "
            "Raise 'max_pixels' if the model takes more, or send it in parts."
        )
    name = f"Page {picture.page} of {picture.field}" if picture.page else picture.field
    return tuple(f"{name} {warning}" for warning in warnings)


def _is_illegible(notes: Notes, size: Size, scale: float) -> bool:
    if notes.type_pixels:
        return notes.type_pixels * scale < LEGIBLE_PIXELS
    short, long = sorted(size)
    is_strip = long >= STRIP_RATIO * short and short >= NARROWEST_STRIP  # a narrower one holds no such lines
    return is_strip and short * scale < min(NARROWEST_STRIP, short / 2)
